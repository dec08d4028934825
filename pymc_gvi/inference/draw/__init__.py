"""The third step: draw from q, or by chains that start there."""
