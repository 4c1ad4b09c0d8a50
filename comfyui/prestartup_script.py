"""Turns on the spilling allocator if HEADRACE_SPILL is set, to 1 or to a limit on host memory such as 32GiB.

ComfyUI runs this before it starts CUDA, which is the only time that the allocator can be replaced.
"""

import logging
import os

if (setting := os.environ.get("HEADRACE_SPILL", "0")) not in ("", "0"):
    from comfy.cli_args import args

    import headrace.obstacles

    # The nodes say what the obstacle is, when they are loaded.
    if not headrace.obstacles.known_without_torch():
        headrace.spill.enable(host_limit=None if setting == "1" else setting)
        # Each of these is another allocator, which would compete for the card.
        args.enable_dynamic_vram, args.disable_dynamic_vram, args.cuda_malloc = False, True, False
        logging.info("Headrace: spilling to host memory is on; dynamic VRAM and cudaMallocAsync are off.")
