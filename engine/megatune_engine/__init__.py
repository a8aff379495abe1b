"""The trainer, as a library. Importing this package, its spec or its reports does not import torch."""
