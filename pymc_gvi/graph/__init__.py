"""A PyMC model as a prior and per-row terms, evaluated at many draws at once."""
