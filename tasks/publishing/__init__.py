"""Publishing a store's databases, pruning old ones, and pulling one to a simulator's host."""
