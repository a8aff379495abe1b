"""Several models' loss and scores on one file."""
