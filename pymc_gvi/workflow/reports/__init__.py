"""One page on a fit, for a reader who did not make it."""
