"""A node pack that gives the benchmark seeded models and a clock. Only ComfyUI imports it."""

from .nodes import NODE_CLASS_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS"]
