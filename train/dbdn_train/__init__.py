"""Trains DBDNs: one loop, driven by a recipe."""
