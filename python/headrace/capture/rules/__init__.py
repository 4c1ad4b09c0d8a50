"""The table of torch functions that the engine runs itself. table.py says what a rule is."""

from headrace.capture.rules import (
    arithmetic,
    bits,
    composites,
    creation,
    indexing,
    layers,
    products,
    reductions,
    shapes,
    signals,
    spectra,
)
from headrace.capture.rules.table import RULES, SECOND_RULES

__all__ = [
    "RULES",
    "SECOND_RULES",
    "arithmetic",
    "bits",
    "composites",
    "creation",
    "indexing",
    "layers",
    "products",
    "reductions",
    "shapes",
    "signals",
    "spectra",
]
