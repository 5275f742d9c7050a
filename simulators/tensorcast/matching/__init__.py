"""A model of how TensorCast picks a table's row for a query."""
