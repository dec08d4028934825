"""A model and the three choices, as an energy and its gradient."""
