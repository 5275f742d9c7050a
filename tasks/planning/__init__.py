"""Turning suites and simulator traces into the cases that a run measures."""
