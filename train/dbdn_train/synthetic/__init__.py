"""Renders the kinds of content that photos lack.

Each renderer maps a square uint8 RGB crop of a photo, whose size is a multiple of `scale`, to an
HR image of the same shape. The crop supplies backgrounds, colors and tones.
"""
