"""`eraselab tune`: the same search for every method, on concepts that the suite does not score."""
