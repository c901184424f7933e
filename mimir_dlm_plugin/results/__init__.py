"""A run's record, its statistics, the verdict and the gates."""
