"""opledger: measured kernel times for LLM performance simulators."""
