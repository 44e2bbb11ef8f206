"""All that crosses between a run's processes: its settings, messages, calls and status."""
