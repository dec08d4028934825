"""The second step: fit the family at the best optimum."""
