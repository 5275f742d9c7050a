"""The kernels of a vision tower that a language model does not have."""
