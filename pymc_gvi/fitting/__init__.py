"""A plan of stages, which takes a problem to a fit."""
