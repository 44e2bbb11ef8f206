"""From the run's splits to one worker's batches."""
