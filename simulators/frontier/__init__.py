"""Frontier: what it asks for, and the profiling tables that it reads. See docs/exports.md."""
