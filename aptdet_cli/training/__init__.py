"""The one training loop, and what a job needs around it."""
