"""Running under a scheduler: a job's nodes, the links between them, and submitting a job."""
