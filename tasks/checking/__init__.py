"""Deciding which measured times to believe."""
