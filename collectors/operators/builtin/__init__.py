"""The built-in declarations. Every Operator subclass with a kernel type in this package is in the catalogue."""
