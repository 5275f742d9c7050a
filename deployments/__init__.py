"""Example configurations and deployment files."""
