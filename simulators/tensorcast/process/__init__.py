"""Running an unpatched TensorCast in its own interpreter."""
