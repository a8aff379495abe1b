"""Where a model's tensors live between uses: in host memory, on disk, or cached on the GPU."""
