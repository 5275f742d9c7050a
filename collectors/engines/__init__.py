"""Running a real serving engine in the worker: its layers, one at a time, and its whole steps."""
