"""Upscales video files through PyAV, the extra `video`."""
