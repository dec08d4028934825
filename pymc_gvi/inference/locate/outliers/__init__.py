"""Tell the rows that the model explains from a cluster of outliers, and stay with the former."""
