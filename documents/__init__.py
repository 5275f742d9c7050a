"""Reading the YAML that people write."""
