"""Mapping rules: one base set and an overlay for each family of stacks."""
