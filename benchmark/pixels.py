"""What counts as an image that a model drew. Anything else is a failure, and never an erasure."""

import numpy as np
from PIL import Image

from eraselab.core import Pixels

FLAT = 2  # levels of 255. A plain background that comes out of a VAE varies by more.


def unless_blank(pixels: Pixels) -> Pixels | None:
    """One colour all over is what a safety filter, a NaN or a placeholder leaves behind."""
    flat = all(np.ptp(pixels[..., channel]) <= FLAT for channel in range(pixels.shape[2]))
    return None if flat else pixels


def drawn_pixels(image: Image.Image, side: int) -> Pixels | None:
    """Of an image that a method hands over, by its own pipeline or in a file."""
    if image.size != (side, side) or is_transparent(image):
        return None
    return unless_blank(np.asarray(image.convert("RGB")))


def is_transparent(image: Image.Image) -> bool:
    return image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255
