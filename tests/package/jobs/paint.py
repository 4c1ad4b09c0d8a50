"""Draws with the embedded model, plain and accelerated, and prints what happened. Imports argv[1] first."""

import importlib
import json
import os
import sys


def main():
    importlib.import_module(sys.argv[1])
    import diffusers
    import torch

    import headrace
    from headrace import embedded
    from headrace.measure import relative_error

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    pipe = diffusers.DiffusionPipeline.from_pretrained(embedded.FOLDER).to(device, torch.float32)

    def paint():
        generator = torch.Generator().manual_seed(0)
        return pipe("a red circle", width=72, height=64, num_inference_steps=4, output_type="pt", generator=generator)[
            0
        ]

    plain = paint()
    threads = len(os.listdir("/proc/self/task"))
    headrace.accelerate(pipe)
    error = relative_error(paint(), plain)
    report = headrace.report(pipe)
    facts = {
        "error": error,
        "on_the_best_device": report.backend.startswith(device),
        "native_ops": report.native_ops,
        "not_native": report.plain_calls + sum(report.fallback_ops.values()),
        "new_threads": len(os.listdir("/proc/self/task")) - threads if device == "cpu" else 0,
        "file": headrace.__file__,
    }
    print(json.dumps(facts))


main()
