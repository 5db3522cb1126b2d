"""Replays one workload against Headroom and against its rivals."""
