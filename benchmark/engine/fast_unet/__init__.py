"""A quicker pass through the networks of Stable Diffusion 1, 2 and XL. Only their backbones use it."""
