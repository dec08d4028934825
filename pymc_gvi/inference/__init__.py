"""Put a model and the three choices together, fit them, and report."""
