"""The managed session: input, update rules, checkpoints, evaluation and export."""
