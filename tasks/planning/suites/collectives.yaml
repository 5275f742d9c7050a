description: The four collectives from 1 KiB to 512 MiB, on every group size and tier that the cluster can reach.

collectives:
  - dtypes: bf16
