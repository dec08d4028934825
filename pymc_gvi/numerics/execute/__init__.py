"""Running a PyTensor graph at many draws at once."""
