"""Figures that the package reads: published ones, and what each method needs on Stable Diffusion 1.4."""
