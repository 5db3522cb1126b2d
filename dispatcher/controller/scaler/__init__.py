"""The optional scaler: PoolScalers, and the order in which a shrinking workload loses pods."""
