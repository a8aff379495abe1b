"""The two checks at the start of a job, which catch a model or a GPU that the engine would train wrongly.

`self_check` holds streaming against the model's own forward pass (`reference`). `kernel_check` holds the GPU's fast
kernels against plain PyTorch, gradients included. docs/models.md says what each covers.
"""
