"""What `lite` and `nano` share: a box and its objectness at every point of a pyramid, as in FCOS."""
