"""The machine: its memory, CUDA streams, compiler, threads and random numbers."""
