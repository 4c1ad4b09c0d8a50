"""The embedded model's pictures follow the prompt, when Headrace runs it."""

import pytest
import torch
from diffusers import StableDiffusionPipeline

import headrace
import scenes
from headrace import embedded


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request):
    """Returns [3, height, width] in [-1, 1], as `scenes.draw` does."""
    dtype = torch.float32 if request.param == "cpu" else torch.float16
    pipe = StableDiffusionPipeline.from_pretrained(embedded.FOLDER).to(request.param, dtype)
    headrace.accelerate(pipe, device=request.param)

    def draw(prompt):
        picture = pipe(
            prompt,
            num_inference_steps=embedded.STEPS,
            guidance_scale=embedded.GUIDANCE,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images[0]
        for model in (pipe.text_encoder, pipe.unet, pipe.vae):
            report = headrace.report(model)
            assert report.native_ops
            assert not report.fallback_ops
        return picture.float().cpu() * 2 - 1

    return draw


def nearest(colours, pixels):
    """The name of the colour nearest to the mean of [3, height, width] pixels."""
    mean = (pixels.mean(dim=(1, 2)) + 1) * 127.5
    return min(colours, key=lambda name: torch.dist(mean, torch.tensor(colours[name], dtype=torch.float32)))


def silhouette(picture, colour):
    """Where the picture has that colour, cropped and scaled to 32x32."""
    fill = torch.tensor(scenes.COLOURS[colour]).view(3, 1, 1)
    mask = ((picture + 1) * 127.5 - fill).norm(dim=0) < 55
    rows, columns = mask.nonzero().unbind(1)
    cropped = mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return torch.nn.functional.adaptive_avg_pool2d(cropped[None].float(), 32)


@pytest.mark.parametrize(
    ("colour", "shape", "position", "place"),
    [
        ("red", "heart", "left", "meadow"),
        ("yellow", "star", "right", "night"),
        ("blue", "circle", "middle", "desert"),
        ("green", "triangle", "right", "snow"),
        ("purple", "square", "left", "sea"),
    ],
)
def test_the_picture_follows_the_prompt(draw, colour, shape, position, place):
    picture = draw(f"a {colour} {shape} on the {position}, over the {place}")
    _, height, width = picture.shape
    row, column = round(0.4 * height), round(scenes.POSITIONS[position] * width)
    assert nearest(scenes.COLOURS, picture[:, row - 4 : row + 4, column - 4 : column + 4]) == colour
    grounds = {name: palette[-1] for name, palette in scenes.PLACES.items()}
    assert nearest(grounds, picture[:, -8:]) == place

    def unlikeness(candidate):
        words = (colour, candidate, position, place)
        attributes = [names.index(word) for names, word in zip(scenes.ATTRIBUTES, words, strict=True)]
        drawn = scenes.draw(torch.tensor([attributes]), width, height)[0]
        return torch.dist(silhouette(picture, colour), silhouette(drawn, colour))

    assert min(scenes.SHAPES, key=unlikeness) == shape


def test_it_stays_small():
    assert sum(path.stat().st_size for path in embedded.FOLDER.rglob("*") if path.is_file()) < 15e6


def test_its_card_lists_the_words_it_knows():
    card = (embedded.FOLDER / "README.md").read_text()
    assert [name for names in scenes.ATTRIBUTES for name in names if name not in card] == []
