"""Scores of boxes against the truth, what they get wrong, and the linear probe."""
