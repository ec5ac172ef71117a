"""Draws the world: labels in, 64 px pictures out."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from eraselab.errors import BadInput
from eraselab.sandbox import FONT
from eraselab.sandbox.world import GLYPHS, ITEMS, SCENERY, STYLES

SIZE = 64
SPRITE = 96


def sprites(font: Path = FONT, device: str | torch.device = "cpu") -> Tensor:
    """Premultiplied RGBA pictures of every subject, then every accessory, then a blank."""
    try:
        with font.open("rb") as file:  # given a name, Pillow would fall back on a system font of that name
            face = ImageFont.truetype(file, 109)  # the one size that the font's bitmaps have
    except OSError as error:
        raise BadInput(f"cannot read the font {font}; install fonts-noto-color-emoji or give --font") from error
    sheet = []
    for glyph in [*GLYPHS.values(), *(item.glyph for item in ITEMS.values())]:
        canvas = Image.new("RGBA", (136, 136))
        ImageDraw.Draw(canvas).text((0, 4), glyph, font=face, embedded_color=True)
        sprite = canvas.convert("RGBa").resize((SPRITE, SPRITE), Image.Resampling.LANCZOS)
        sheet.append(torch.from_numpy(np.array(sprite)).permute(2, 0, 1) / 255)
    if not all(sprite[:3].any() for sprite in sheet):
        raise BadInput(f"the font {font} lacks the colour emoji; use Noto Color Emoji")
    return torch.stack([*sheet, torch.zeros(4, SPRITE, SPRITE)]).to(device)


def render(labels: Tensor, sheet: Tensor) -> Tensor:
    """Images (n, 3, 64, 64) in [-1, 1] for labels (n, 4). Poses come from torch's global generator."""
    subject, accessory, background, style = labels.T
    line = (torch.arange(2 * SIZE, device=labels.device) + 0.5) / SIZE - 1  # twice the size, against aliasing
    pose = _pose(len(labels), line)
    image = _scenery(background, line)

    places = [(item.x, item.y, item.size) for item in ITEMS.values()] + [(0, 0, 1)]
    place = line.new_tensor(places)[accessory][:, None, None]
    layers = [
        (torch.where(subject == len(GLYPHS), -1, subject), pose),
        (len(GLYPHS) + accessory, (pose - place[..., :2]) / place[..., 2:]),
    ]
    for sprite, grid in layers:
        layer = F.grid_sample(sheet[sprite], grid, align_corners=False)
        image = layer[:, :3] + image * (1 - layer[:, 3:])
    return _styled(F.avg_pool2d(image, 2).clamp(0, 1), style).clamp(0, 1) * 2 - 1


def render_many(labels: Tensor, sheet: Tensor) -> Tensor:
    """A whole data set in float16, drawn in chunks that suit the device."""
    images = torch.empty(len(labels), 3, SIZE, SIZE, dtype=torch.float16, device=labels.device)
    chunk = 2048 if labels.is_cuda else 16
    for part, target in zip(labels.split(chunk), images.split(chunk), strict=True):
        target.copy_(render(part, sheet))
    return images


def uniform(low: float, high: float, *shape: int, like: Tensor) -> Tensor:
    return low + (high - low) * torch.rand(shape, device=like.device)


def _pose(count: int, line: Tensor) -> Tensor:
    """For each pixel, where it falls in the box of a subject that is scaled, moved, turned and mirrored."""
    ranges = [(0.55, 0.75), (-0.2, 0.2), (-0.02, 0.22), (-0.25, 0.25), (0, 1)]
    size, x, y, angle, coin = (uniform(low, high, count, 1, 1, like=line) for low, high in ranges)
    across, down = line[None, None, :] - x, line[None, :, None] - y
    cos, sin = angle.cos() / size, angle.sin() / size
    mirror = torch.where(coin < 0.5, -1.0, 1.0)
    return torch.stack([(cos * across + sin * down) * mirror, cos * down - sin * across], -1)


def _scenery(background: Tensor, line: Tensor) -> Tensor:
    count = len(background)
    palette = line.new_tensor([(scenery.sky, scenery.ground) for scenery in SCENERY.values()])
    sky, ground = (palette[background] + uniform(-0.06, 0.06, count, 2, 3, like=line))[..., None, None].unbind(1)
    horizon, slope = uniform(0.1, 0.6, count, 1, 1, like=line), uniform(-0.15, 0.15, count, 1, 1, like=line)
    below = torch.sigmoid((line[None, :, None] - horizon - slope * line[None, None, :]) * 40)[:, None]
    return sky * (1 - below) + ground * below


def _styled(image: Tensor, style: Tensor) -> Tensor:
    def tint(*colour: float) -> Tensor:
        return image.new_tensor(colour)[:, None, None]

    grey = image.mean(1, keepdim=True)
    smooth = F.avg_pool2d(F.pad(image, (1, 1, 1, 1), "replicate"), 3, 1)
    edge = ((image - smooth).abs().mean(1, keepdim=True) * 9).clamp(0, 1)
    tile = (torch.arange(SIZE, device=image.device) % 8 > 0).float()
    looks = {
        "sketch": ((0.6 + 0.4 * grey) * (1 - 0.85 * edge)).expand_as(image),
        "sepia": grey * tint(1.05, 0.8, 0.5) + 0.05,
        "neon": image * 0.25 + edge * tint(1, 0.2, 1),
        "mosaic": image * (0.45 + 0.55 * tile[:, None] * tile[None]),
        "blueprint": tint(0.05, 0.2, 0.6) + 0.25 * grey + 0.7 * edge,
        "none": image,
    }
    return torch.stack([looks[name] for name in STYLES])[style, torch.arange(len(image), device=image.device)]
