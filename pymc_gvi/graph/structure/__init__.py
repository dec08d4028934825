"""What can be learnt of a model's shape: hierarchies, groups, series and sparsity."""
