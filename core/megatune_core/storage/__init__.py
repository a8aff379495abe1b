"""Where bytes are kept: shared storage, and scratch folders on local disk."""
