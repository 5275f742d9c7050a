"""Setting up a night's runs, and summing them up."""
