"""Copies of measured rows, spelled so that TensorCast's reader finds the right one. See docs/respelling.md."""
