"""Comparing a database with another, or with a replay of a trace."""
