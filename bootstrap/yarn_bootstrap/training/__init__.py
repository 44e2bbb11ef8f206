"""What runs inside a task: the server, the session and checkpoints."""
