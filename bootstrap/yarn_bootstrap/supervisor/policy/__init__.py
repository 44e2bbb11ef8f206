"""Every decision of a run, as a state machine over snapshots and a clock. It does no I/O."""
