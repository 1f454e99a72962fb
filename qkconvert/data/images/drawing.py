"""Seeded images of several kinds, each with a question and its answer."""

import itertools
import random
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Size = tuple[int, int]
_SIZES = ((448, 448), (512, 384), (336, 448), (704, 352), (384, 256), (448, 336), (336, 336))
_COLORS = ("red", "blue", "green", "orange", "purple", "black", "yellow", "brown", "pink", "teal", "grey", "navy")
_SIDES = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 64}


class CaptionedImage(NamedTuple):
    image: Image.Image
    question: str = "Describe this picture."
    answer: str = ""


def drawn_images(seed: str, passages: Sequence[str]) -> Iterator[CaptionedImage]:
    """An endless supply of images. `passages` is text to write in them."""
    rng = random.Random(seed)
    kinds = (_scene, _page, _chart, _texture, _shapes, _noise, _scene, _page, _scene)
    for kind, size in zip(itertools.cycle(kinds), itertools.cycle(_SIZES), strict=False):
        yield kind(rng, size, rng.choice(passages))


def _scene(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    """Shaded objects of every size that hide one another, which is much how a photograph's pixels are spread."""
    palette = _clouds(rng, size, roughness=0.3, color=rng.uniform(0.1, 0.9))
    image = palette.copy()
    draw = ImageDraw.Draw(image)
    count = rng.choice([30, 300])
    radii = [min(200, 6 / rng.uniform(1e-3, 1) ** 0.7) for _ in range(count)]
    for radius in sorted(radii, reverse=True):
        x, y = _point(rng, size)
        corners = [(x + rng.gauss(0, radius), y + rng.gauss(0, radius)) for _ in range(rng.randint(3, 7))]
        fill = palette.getpixel(_point(rng, size))
        if rng.random() < 0.5:
            draw.polygon(corners, fill)
        else:
            draw.circle((x, y), radius, fill)
    image = image.filter(ImageFilter.GaussianBlur(rng.choice([0.5, 1, 3])))
    image = Image.blend(image, _clouds(rng, size, roughness=0.8, color=0.2), rng.uniform(0.15, 0.5))
    return CaptionedImage(image if rng.random() < 0.8 else image.convert("L").convert("RGB"))


def _page(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    height = rng.choice([12, 16, 22, 32])
    paper, ink = rng.choice([("white", "black")] * 3 + [("#223", "ivory")])
    lines = textwrap.wrap(passage, int(1.8 * size[0] / height))[: int(size[1] / height / 1.3)]
    image = Image.new("RGB", size, paper)
    ImageDraw.Draw(image).multiline_text((12, 10), "\n".join(lines), ink, ImageFont.load_default(height))
    if rng.random() < 0.5:  # as if photographed
        image = image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=paper)
        image = Image.blend(image, _clouds(rng, size, roughness=0.5, color=0.1), 0.35)
    return CaptionedImage(image, "What does this say?", " ".join(lines)[:200])


def _chart(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    labels = [word[:7] for word in passage.split()[: rng.randint(3, 6)]] or ["all"]
    values = [rng.randint(5, 99) for _ in labels]
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    floor, step = size[1] - 30, size[0] / (len(labels) + 1)
    tops = [(step * (i + 1), floor - value * (floor - 30) / 100) for i, value in enumerate(values)]
    kind = rng.choice(["bar", "line"])
    draw.line([(20, 10), (20, floor), (size[0] - 10, floor)], "black", 2)
    draw.line(tops, rng.choice(_COLORS), 3 if kind == "line" else 0)
    for (x, y), label, value in zip(tops, labels, values, strict=True):
        box = (x - step / 3, y, x + step / 3, floor) if kind == "bar" else (x - 4, y - 4, x + 4, y + 4)
        draw.rectangle(box, "teal")
        draw.text((x, y - 6), str(value), "black", font, "mb")
        draw.text((x, floor + 6), label, "black", font, "mt")
    readings = ", ".join(f"{label} is {value}" for label, value in zip(labels, values, strict=True))
    return CaptionedImage(image, "What does the chart show?", f"It is a {kind} chart: {readings}.")


def _shapes(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    ground, *colors = rng.sample(("white", *_COLORS), rng.randint(2, 6))
    image = Image.new("RGB", size, ground)
    names = rng.choices(list(_SIDES), k=len(colors))
    for color, name in zip(colors, names, strict=True):
        circle = (*_point(rng, size), rng.randint(30, 110))
        ImageDraw.Draw(image).regular_polygon(circle, _SIDES[name], rng.randrange(90), color)
    listed = " and ".join(f"a {color} {name}" for color, name in zip(colors, names, strict=True))
    return CaptionedImage(image, "Which shapes are there?", f"There is {listed}, on a {ground} background.")


def _texture(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    """Stripes and checks, bent as wood or cloth is."""
    y, x = np.mgrid[: size[1], : size[0]]
    bend = np.asarray(_clouds(rng, size, roughness=0.4, color=0))[..., 0] * rng.choice([0.0, 0.05, 0.15])
    waves = sum(np.sin(x * rng.gauss(0, 0.15) + y * rng.gauss(0, 0.15) + bend) for _ in range(rng.randint(1, 3)))
    mask = Image.fromarray((128 + 127 * np.tanh(waves * rng.uniform(0.5, 4))).astype(np.uint8))
    front, back = (_clouds(rng, size, roughness=0.7, color=0.6) for _ in range(2))
    return CaptionedImage(Image.composite(front, back, mask))


def _noise(rng: random.Random, size: Size, passage: str) -> CaptionedImage:
    return CaptionedImage(Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])))


def _clouds(rng: random.Random, size: Size, roughness: float, color: float) -> Image.Image:
    """Noise at every scale, with each finer one `roughness` times as strong."""
    total = np.zeros((size[1], size[0], 3), np.float32)
    for octave, side in enumerate(2**power for power in range(1, 9)):
        grid = Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side))
        total += roughness**octave * (np.asarray(grid.resize(size, Image.Resampling.BICUBIC), np.float32) - 128)
    mixed = color * total + (1 - color) * total[..., :1]
    return Image.fromarray((mixed * rng.uniform(0.5, 1) + rng.uniform(80, 170)).clip(0, 255).astype(np.uint8))


def _point(rng: random.Random, size: Size) -> tuple[int, int]:
    return rng.randrange(size[0]), rng.randrange(size[1])
