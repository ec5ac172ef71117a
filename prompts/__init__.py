"""The built-in suites and their word lists: data, not code."""
