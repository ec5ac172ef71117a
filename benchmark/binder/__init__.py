"""The Neural Systematic Binder (Singh, Kim and Ahn, ICLR 2023), its baselines and its metrics."""
