"""Data only: the bundled models, their graphs, their index and their model card."""
