"""Reading the logs of nccl-tests and hccl_test, the vendors' benchmarks of collectives. See docs/importing.md."""
