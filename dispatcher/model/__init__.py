"""Frozen types: the one schema behind the file, REST and the custom resources."""
