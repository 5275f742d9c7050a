"""Writing, reading and verifying the CSV tables of a TensorCast database."""
