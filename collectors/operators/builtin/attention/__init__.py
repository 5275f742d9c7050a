"""The attention kernels, and those that prepare latent attention."""
