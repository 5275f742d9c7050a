"""Carrying a run from its request to its record in the ledger."""
