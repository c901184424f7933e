"""Statistics on arrays of scores, with NumPy and SciPy only."""
