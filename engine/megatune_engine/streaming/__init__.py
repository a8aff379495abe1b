"""The streamed step: weights live in host memory and visit the GPU one unit at a time."""
