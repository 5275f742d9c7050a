"""Checking NVIDIA cards."""
