"""Recording profiler captures and other writers' databases in the ledger."""
