"""The doors from PyMC and Bambi to the engine, and a fit as ArviZ data."""
