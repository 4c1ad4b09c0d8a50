"""Every row, in the order in which they run."""

from headrace.bench import attention, batches, changes, fp8, rows, spilling, trend, vulkan
from headrace.bench.comfyui import rows as comfyui
from headrace.bench.compiled import rows as compiled
from headrace.bench.speech import rows as speech
from headrace.bench.training import rows as training

_GROUPS = (rows, trend, compiled, fp8, changes, comfyui, spilling, speech, training, attention, vulkan, batches)
ROWS = tuple(row for group in _GROUPS for row in group.ROWS)
