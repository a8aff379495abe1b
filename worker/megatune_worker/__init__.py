"""The Celery worker, whose task claims a job and supervises its training process."""
