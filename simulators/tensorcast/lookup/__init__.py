"""Answering latency queries from a TensorCast database."""
