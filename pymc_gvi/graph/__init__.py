"""A model as its parts: variables, a prior, and terms with one entry for each row."""
