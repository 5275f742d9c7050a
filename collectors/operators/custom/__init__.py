"""Kernels written in pyasc and PyPTO."""
