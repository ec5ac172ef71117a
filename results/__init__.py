"""Figures that the package reads: published ones, and those that `make gpu-check` measured."""
