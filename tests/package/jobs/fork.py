"""Calls a model on two threads and again in a forked child, which fails if it hangs or gets another result."""

import json
import os
import signal

import torch

import headrace

torch.set_grad_enabled(False)
torch.set_num_threads(2)
model, x = headrace.accelerate(torch.nn.Conv2d(32, 32, 3)), torch.randn(1, 32, 96, 96)
wanted = model(x).numpy()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if (model(x).numpy() == wanted).all() else 1)
print(json.dumps({"status_of_child": os.wait()[1], "calls": headrace.report(model).calls}))
