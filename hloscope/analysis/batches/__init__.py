"""Memory as a function of the batch size, and the largest batch that fits."""
