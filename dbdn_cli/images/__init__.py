"""Image files, with their frames and metadata. The entry points are `read` and `write`."""
