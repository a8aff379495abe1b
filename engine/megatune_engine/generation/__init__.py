"""Sampling replies from a model whose weights live in host memory."""
