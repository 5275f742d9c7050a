"""The deep mode of `doctor`: trying out what a night needs, and packing what that showed for a bug report."""
