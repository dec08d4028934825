"""One file to a stage. Each takes a fit and gives a new one."""
