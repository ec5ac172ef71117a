"""A benchmark for concept erasure in text-to-image diffusion models."""
