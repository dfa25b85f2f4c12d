"""From labels and images to training batches."""
