"""Metrics, subsets of labels and the linear probe."""
