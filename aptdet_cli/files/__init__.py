"""Opening inputs and images, and writing outputs safely. Nothing here uses torch."""
