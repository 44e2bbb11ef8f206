"""The one process of a run that decides: what starts, what is replaced, and how the run ends."""
