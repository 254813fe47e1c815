"""Locates, downloads and unpacks test and training datasets."""
