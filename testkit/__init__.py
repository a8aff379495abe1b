"""What the tests and the benchmarks share: tiny models, real shapes, plain PyTorch and real servers."""
