"""A store that several machines share through S3."""
