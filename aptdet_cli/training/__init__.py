"""The one training loop, its data, and running a trained detector."""
