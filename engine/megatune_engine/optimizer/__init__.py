"""AdamW: on the host's cores, behind the next step, and on the GPU for the units that are cached there."""
