"""Between the host store and files: loading a model, exporting it, and the state from which a job resumes."""
