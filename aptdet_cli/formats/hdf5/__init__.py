"""Features, proposals and boxes as HDF5, in a file or in a pipe."""
