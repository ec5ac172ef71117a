"""Metrics, intervals and ranks: pure functions of stored scores. `docs/metrics.md` defines them."""
