"""Recording profiler captures, other writers' databases, vendors' logs and other stores in the ledger."""
