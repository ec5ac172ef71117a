"""`eraselab speed`: each feature timed beside the stock way of doing it, in one run."""
