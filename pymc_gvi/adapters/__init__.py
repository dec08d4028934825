"""The doors from PyMC to the engine: its ``Inference``, its ``Approximation`` and its models."""
