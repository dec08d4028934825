"""The version, kept here so that a checkout that is not installed knows it too."""

__version__ = "0.4.0"
