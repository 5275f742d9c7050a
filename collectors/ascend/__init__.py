"""Checking the health of Ascend cards, and profiling the jobs that run on them."""
