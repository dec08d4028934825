"""Minimisers that yield their iterates. They know nothing of PyMC or of the other parts."""
