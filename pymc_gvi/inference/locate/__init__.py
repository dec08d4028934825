"""The first step: find the optima that matter, each as a rough Gaussian."""
