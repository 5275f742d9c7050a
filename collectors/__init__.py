"""What measures: the operator catalogue, device adapters, the worker and its supervisor."""
