"""Makes a saved pipeline one that transformers 4 reads as well as 5."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file


def add_older_layout(folder: Path) -> None:
    """Release 4 needs the tokenizer's two older files, and leaves weights random unless they have its prefix."""
    model = json.loads((folder / "tokenizer/tokenizer.json").read_text(encoding="utf-8"))["model"]
    (folder / "tokenizer/vocab.json").write_text(json.dumps(model["vocab"]) + "\n", encoding="utf-8")
    merges = ["#version: 0.2", *(" ".join(pair) for pair in model["merges"])]
    (folder / "tokenizer/merges.txt").write_text("\n".join(merges) + "\n", encoding="utf-8")

    file = folder / "text_encoder/model.safetensors"
    weights = {f"text_model.{name.removeprefix('text_model.')}": it.clone() for name, it in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})
