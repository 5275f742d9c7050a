"""Device adapters: all that differs between an NPU, a GPU and a CPU core. Only the worker imports them."""
