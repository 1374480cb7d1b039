"""Pure functions from a report to its verdict and findings."""
