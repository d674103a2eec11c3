"""Detection metrics, error analysis and reports, in NumPy."""
