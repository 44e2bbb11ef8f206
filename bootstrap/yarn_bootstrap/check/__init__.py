"""`yarn-bootstrap check`: the process that tries a job on a few batches."""
