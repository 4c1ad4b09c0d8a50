"""Captioned scenes: one coloured shape in a landscape, drawn on any torch device."""

import math
import random
import string

import torch
from torch import Tensor

COLOURS = {
    "red": (225, 35, 40),
    "orange": (250, 140, 20),
    "yellow": (250, 225, 40),
    "green": (30, 175, 60),
    "blue": (30, 70, 225),
    "purple": (135, 45, 195),
    "pink": (250, 125, 190),
    "white": (250, 250, 250),
    "black": (18, 18, 22),
}
SHAPES = ("circle", "square", "triangle", "star", "heart")
# The shape's centre, as a share of the picture's width.
POSITIONS = {"left": 0.28, "middle": 0.5, "right": 0.72}
# Top of the sky, sky at the horizon, far hills, near hills.
PLACES = {
    "meadow": ((95, 165, 235), (205, 232, 250), (125, 185, 105), (65, 135, 65)),
    "desert": ((130, 190, 220), (250, 230, 190), (230, 185, 120), (200, 140, 80)),
    "sea": ((120, 195, 235), (225, 242, 248), (45, 150, 185), (15, 95, 150)),
    "snow": ((135, 155, 190), (200, 210, 228), (222, 230, 242), (245, 248, 252)),
    "sunset": ((70, 50, 120), (250, 165, 105), (120, 65, 95), (60, 35, 70)),
    "night": ((16, 22, 62), (60, 75, 130), (30, 42, 78), (14, 22, 44)),
}
# A scene is described by one index into each of these.
ATTRIBUTES = (tuple(COLOURS), SHAPES, tuple(POSITIONS), tuple(PLACES))
UNSAID = -1

_OPENINGS = ("a", "a", "a", "", "the", "one", "a picture of a", "a photo of a", "a drawing of a")
_POSITION_PHRASES = ("on the {}", "in the {}", "at the {}", "to the {}", "{}")
_PLACE_PHRASES = ("over the {}", "over a {}", "in the {}", "in a {}", "at {}", "above the {}", "{}")
_UNSAID_SHARE = 0.12
_EMPTY_SHARE = 0.06
_NONSENSE_SHARE = 0.3


def words() -> list[str]:
    """Every word that captions use on purpose."""
    phrases = " ".join(_OPENINGS + _POSITION_PHRASES + _PLACE_PHRASES).replace("{}", "")
    return sorted({*phrases.split(), *(name for names in ATTRIBUTES for name in names)})


def random_attributes(count: int) -> Tensor:
    """Returns [count, 4] indices into ATTRIBUTES."""
    return torch.stack([torch.randint(len(names), (count,)) for names in ATTRIBUTES], dim=1)


def _nonsense_word() -> str:
    letters = "".join(random.choices(string.ascii_lowercase, k=random.randint(1, 8)))
    return letters + random.choice(("", "", "", ",", ".", "!", "4"))


def caption(attributes: list[int]) -> tuple[str, list[int]]:
    """Returns a caption, and the attributes with UNSAID for those it leaves out.

    Nonsense is mixed in so that the model learns to pass over words it does not know.
    """
    if random.random() < _EMPTY_SHARE:
        return "", [UNSAID] * len(attributes)
    said = [UNSAID if random.random() < _UNSAID_SHARE else index for index in attributes]
    colour, shape, position, place = (
        "" if index == UNSAID else names[index] for names, index in zip(ATTRIBUTES, said, strict=True)
    )
    phrases = [
        f"{random.choice(_OPENINGS)} {colour} {shape}",
        position and random.choice(_POSITION_PHRASES).format(position),
        place and random.choice(_PLACE_PHRASES).format(place),
    ]
    if random.random() < 0.4:
        random.shuffle(phrases)
    parts = random.choice((" ", " ", ", ")).join(filter(None, phrases)).split()
    if random.random() < _NONSENSE_SHARE:
        for _ in range(random.randint(1, 6)):
            parts.insert(random.randint(0, len(parts)), _nonsense_word())
    return " ".join(parts), said


def _outline_distances(x: Tensor, y: Tensor) -> Tensor:
    """Roughly the distance to each shape's outline, negative inside; y points up, radius is 1."""
    x = x.abs()
    radius = torch.hypot(x, y)
    circle = radius - 0.9
    square = torch.maximum(x, y.abs()) - 0.78
    triangle = torch.maximum(0.866 * x + 0.5 * (y + 0.2), -(y + 0.2)) - 0.58
    # Folding the plane onto half of one arm leaves a single straight edge.
    arm = 2 * math.pi / 5
    angle = ((torch.atan2(x, y) + arm / 2) % arm - arm / 2).abs()
    star = radius * torch.sin(angle + 0.42) - 0.46
    lobe = torch.hypot(x - 0.46, y - 0.3) - 0.55
    tip = torch.maximum(0.707 * (x - y) - 0.663, 0.707 * (x + y) - 0.537).maximum(y - 0.3)
    return torch.stack([circle, square, triangle, star, torch.minimum(lobe, tip)], dim=1)


def draw(attributes: Tensor, width: int, height: int) -> Tensor:
    """Returns [count, 3, height, width] pictures in [-1, 1] on the device of `attributes`."""
    count, device = len(attributes), attributes.device
    colour, shape, position, place = attributes.unbind(1)

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(count, 1, 1, 1, device=device).uniform_(low, high)

    def paint(picture: Tensor, fill: Tensor, distance_pixels: Tensor) -> Tensor:
        return torch.lerp(picture, fill, (0.5 - distance_pixels / 1.5).clamp(0, 1))

    across = torch.linspace(0, 1, width, device=device).view(1, 1, 1, width)
    down = torch.linspace(0, 1, height, device=device).view(1, 1, height, 1)
    palettes = torch.tensor(list(PLACES.values()), device=device) / 255
    zenith, horizon, far, near = palettes[place, :, :, None, None].unbind(1)

    picture = torch.lerp(zenith, horizon, (down / 0.75).clamp(max=1))
    for fill, level in ((far, 0.73), (near, 0.86)):
        wave = torch.sin(across * uniform(4, 9) + uniform(0, 2 * math.pi))
        ridge = level + uniform(-0.02, 0.02) + uniform(0.01, 0.04) * wave
        picture = paint(picture, fill, (ridge - down) * height)

    radius_pixels = uniform(0.21, 0.24) * min(width, height)
    centres = torch.tensor(list(POSITIONS.values()), device=device)[position].view(-1, 1, 1, 1)
    x = (across - centres - uniform(-0.015, 0.015)) * width / radius_pixels
    y = (uniform(0.37, 0.43) - down) * height / radius_pixels
    distance = _outline_distances(x, y)[torch.arange(count, device=device), shape]
    fill = torch.tensor(list(COLOURS.values()), device=device)[colour, :, None, None] / 255
    lit = (fill + 0.07 * (y - x).clamp(-1.5, 1.5)).clamp(0, 1)
    return paint(picture, lit, distance * radius_pixels) * 2 - 1
