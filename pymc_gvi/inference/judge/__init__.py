"""The fourth step: look for reasons not to trust q or the draws."""
