"""Erasure methods, a file each, and the helpers that they share."""
