"""The stages that look for reasons not to trust a fit."""
