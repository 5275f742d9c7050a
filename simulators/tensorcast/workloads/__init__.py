"""From a model and its ranges to the cases that answer all of the optimiser's queries, and the audit of the answers."""
