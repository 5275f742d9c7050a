"""Profiler captures: finding their files, reading their kernels and checking them."""
