"""Upscales many files: output names, shards and concurrency."""
