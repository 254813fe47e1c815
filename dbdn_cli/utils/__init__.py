"""Errors, files, downloads, threads, progress and devices."""
