"""TensorCast, the simulator of Ascend's msmodeling: what it asks for, and the database that it reads."""
