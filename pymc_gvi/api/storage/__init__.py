"""A fit as ArviZ data, and back."""
