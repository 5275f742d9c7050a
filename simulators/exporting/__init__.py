"""What the simulators share that read an export, and whose queries follow from a model's sizes alone."""
