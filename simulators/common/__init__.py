"""What all simulators have in common: the interface through which the stages use them, and its types."""
