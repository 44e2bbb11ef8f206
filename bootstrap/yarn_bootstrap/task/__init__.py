"""All that a ps, worker or evaluator process has before its job runs."""
