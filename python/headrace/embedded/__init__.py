"""A small trained Stable Diffusion pipeline that ships with the package; README.md is its card."""

from pathlib import Path

FOLDER = Path(__file__).parent
STEPS = 8
GUIDANCE = 2.0
EXAMPLE_PROMPT = "a red heart on the left, over a meadow"
