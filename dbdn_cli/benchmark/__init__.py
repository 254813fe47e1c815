"""Evaluates models and other tools' outputs with the standard super-resolution protocol."""
