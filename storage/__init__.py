"""The ledger, the mapping rules, and the databases generated from the two."""
