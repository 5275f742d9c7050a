"""What a store keeps of each workload beside a stack's rules: its reference steps, and its error against the engine."""
