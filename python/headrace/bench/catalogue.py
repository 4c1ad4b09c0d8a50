"""Every row, in the order in which they run."""

from headrace.bench import attention, batches, changes, rows, spilling, vulkan
from headrace.bench.comfyui import rows as comfyui
from headrace.bench.speech import rows as speech
from headrace.bench.training import rows as training

ROWS = tuple(
    row for it in (rows, changes, comfyui, spilling, speech, training, attention, vulkan, batches) for row in it.ROWS
)
