"""The model catalog, and one subpackage per architecture."""
