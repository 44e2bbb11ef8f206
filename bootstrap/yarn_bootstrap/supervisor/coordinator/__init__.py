"""The supervisor's service to tasks."""
