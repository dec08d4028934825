"""Which stages a call runs, and the running of them."""
