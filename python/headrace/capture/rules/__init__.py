"""The table of torch functions that the engine runs itself. table.py says what a rule is."""

from headrace.capture.rules import arithmetic, creation, indexing, layers, products, reductions, shapes
from headrace.capture.rules.table import RULES

__all__ = ["RULES", "arithmetic", "creation", "indexing", "layers", "products", "reductions", "shapes"]
