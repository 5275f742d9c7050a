"""Answering latency queries from a TensorCast database.

Two keys say which row is meant:

- The measured key, `rows.MEASURED_KEY`, is all that was measured: tensors, true dtypes and attributes. `query` finds a
  row by it, and `diff` pairs the rows of two databases by it.
- The simulator's key, `matching.keys.keys_of`, is only what TensorCast compares. It takes float16 for bfloat16, for
  example, and a transposed weight for a plain one. `search.py` finds the rows for a trace's cases by it.
"""
