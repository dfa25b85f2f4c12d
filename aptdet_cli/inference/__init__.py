"""Running a trained detector: on tiles, on whole images of any size, and from Python."""
