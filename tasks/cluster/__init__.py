"""Describing a cluster's devices, and locking them for a measurement."""
