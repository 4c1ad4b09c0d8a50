"""Turns jobs into the bytes of their files, and keeps its model warm from one to the next."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from headrace import Error
from headrace.batch.jobs import Job, Order
from headrace.cli import models
from headrace.cli.choice import best_device_without_torch
from headrace.cli.libraries import prepare_libraries
from headrace.voice import Voice

Maker = Callable[[Job], bytes]


def open_maker(order: Order) -> Maker:
    return _Speaker(order) if order.kind == "speech" else _Artist(order)


def attempt(maker: Maker, job: Job) -> bytes | str:
    """The file's bytes, or why there are none."""
    try:
        return maker(job)
    except Exception as error:  # A row's LoRA or voice can fail in any of several libraries.
        return models.summary(error)


class _Speaker:
    def __init__(self, order: Order) -> None:
        self._device = order.device or best_device_without_torch()
        self._format = order.file_format
        self._loaded: tuple[str, Voice] | None = None

    def __call__(self, job: Job) -> bytes:
        settings = job.settings
        if self._loaded is None or self._loaded[0] != job.group:
            self._loaded = None
            self._loaded = job.group, Voice(settings["voice"], speaker=settings.get("speaker"), device=self._device)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"speech.{self._format}")
            self._loaded[1].save(job.prompt, file, speed=settings.get("speed", 1), seed=settings["seed"])
            return file.read_bytes()


class _Artist:
    def __init__(self, order: Order) -> None:
        prepare_libraries("video" if order.kind == "videos" else "image")
        from headrace.cli.filmer import Filmer
        from headrace.cli.painter import Painter

        options = argparse.Namespace(
            model=order.model, device=order.device, prompt="", seed=0, steps=None, guidance=None
        )
        self._sampler = Filmer(options) if order.kind == "videos" else Painter(options)
        self._sampler.shows_progress = False
        self._format = order.file_format
        self._lora: str | None = None

    def __call__(self, job: Job) -> bytes:
        sampler: Any = self._sampler
        get = job.settings.get
        self._use_lora(get("lora"), get("lora_scale", 1.0))
        sampler.set_work(job.prompt, job.settings["seed"], get("steps"), get("guidance"), get("negative_prompt"))
        if self._format == "mp4":
            return bytes(sampler.encode(sampler.film(get("size"), get("frames")), job.settings["fps"]))
        return bytes(sampler.encode(sampler.paint(get("size"), "Drawing"), f".{self._format}"))

    def _use_lora(self, name: str | None, scale: float) -> None:
        pipe = self._sampler.pipe
        if name != self._lora:
            self._lora = None
            pipe.unload_lora_weights()
            if name is not None:
                self._load_lora(name)
            self._lora = name
        if name is not None:
            pipe.set_adapters("row", scale)

    def _load_lora(self, name: str) -> None:
        pipe, path = self._sampler.pipe, Path(name)
        try:
            if path.suffix and not path.exists() and name.count("/") != 1:
                raise Error("there is no such file")
            source, options = (path.parent, {"weight_name": path.name}) if path.is_file() else (name, {})
            pipe.load_lora_weights(str(source), adapter_name="row", **options)
            if not any(pipe.get_list_adapters().values()):
                raise Error("none of its layers is in this model")
        except Exception as error:
            pipe.unload_lora_weights()
            raise Error(f"cannot load the LoRA {name}: {models.summary(error)}") from error
