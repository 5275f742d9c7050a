"""Generating op_mapping.yaml, which tells TensorCast the table that answers each of its operators."""
