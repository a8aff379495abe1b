"""From entries to examples, in batches that `data/tokenizing/parallel.py` can spread over several processes."""
