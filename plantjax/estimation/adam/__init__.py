"""Adam on batches of units, which also trains learned terms: see `fitting`."""
