"""Training-free labels: from images to regions, and from regions to pseudo-classes."""
