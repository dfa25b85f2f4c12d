"""From pseudo-classes to real ones: tiles for a person to name, and the labels that the names give."""
