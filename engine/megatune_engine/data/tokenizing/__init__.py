"""From entries to examples, in batches that `data/parallel.py` can spread over several processes."""
