"""The built-in check profiles."""
