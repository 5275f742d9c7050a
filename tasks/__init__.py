"""The pipeline's steps, as plain functions. Their Prefect wrappers are in `prefect_tasks`."""
