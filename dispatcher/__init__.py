"""The dispatcher: what runs on each node."""
