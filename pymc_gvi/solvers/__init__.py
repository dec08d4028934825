"""Minimisers that yield their iterates. They know nothing of PyMC, or of the rest of the package."""
