"""NVIDIA's aiconfigurator: what it asks for, and the systems directory that it reads. See docs/exports.md."""
