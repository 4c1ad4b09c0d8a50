"""What Headrace knows of its hosts' classes. It imports none of them."""

import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from headrace.errors import UsageError

_DIFFUSERS_AUTOENCODERS = "diffusers.models.autoencoders."
_PARALLEL_WRAPPERS = ("DistributedDataParallel", "DeepSpeedEngine")
# Their modules depend on nothing but their attributes and arguments. The last four lend base classes and decorators.
_LIBRARIES = (
    *("torch", "diffusers", "peft", "headrace"),
    *("accelerate", "huggingface_hub", "transformers.utils", "typing_extensions"),
)


def models_of(target: object) -> dict[str, torch.nn.Module]:
    """A module by itself, the models of a diffusers pipeline, or those of a list of either."""
    if isinstance(target, list | tuple):
        models: dict[str, torch.nn.Module] = {}
        for name, model in (named for part in target for named in models_of(part).items()):
            if model not in models.values():
                models[f"{name} {len(models) + 1}" if name in models else name] = model
        return models
    if isinstance(target, torch.nn.Module):
        # What these do around the model's own forward, such as preparing to share gradients, must run on every call.
        is_wrapper = any(cls.__name__ in _PARALLEL_WRAPPERS for cls in type(target).__mro__)
        return models_of(target.module) if is_wrapper else _callable_parts(type(target).__name__, target)
    components = getattr(target, "components", None)
    if not isinstance(components, Mapping):
        raise UsageError(
            f"Headrace takes a torch.nn.Module, a diffusers pipeline or a list of them, not a {type(target).__name__}."
        )
    return {name: model for name, model in components.items() if isinstance(model, torch.nn.Module)}


def _callable_parts(name: str, module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """A module with no `forward`, such as a ModuleDict, stands for its children."""
    default = torch.nn.Module.forward
    if "forward" in vars(module) or any(getattr(type(module), it) is not default for it in entry_points(module)):
        return {name: module}
    parts = (_callable_parts(f"{name}.{key}", child) for key, child in module.named_children())
    return {key: model for part in parts for key, model in part.items()} or {name: module}


def modules_of(target: object) -> Iterator[tuple[str, torch.nn.Module]]:
    """Every module in the target, since parts such as `pipe.vae.decoder` can be accelerated by themselves."""
    seen: set[torch.nn.Module] = set()
    for name, model in models_of(target).items():
        yield from model.named_modules(memo=seen, prefix=name)


def home_device(model: torch.nn.Module) -> torch.device:
    """Where the model's weights are. Offloaded weights that are nowhere at present count as on the CPU."""
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None or tensor.is_meta else tensor.device


def is_autoencoder(model: torch.nn.Module) -> bool:
    """A diffusers VAE, or its encoder or decoder."""
    return any(cls.__module__.startswith(_DIFFUSERS_AUTOENCODERS) for cls in type(model).__mro__)


def only_drives_training(cls: type) -> bool:
    """DeepSpeed hangs its engine and its optimizer's records on a model and its weights, which never read them."""
    is_layer = issubclass(cls, torch.nn.Module) and cls.__name__ not in _PARALLEL_WRAPPERS
    return cls.__module__.startswith(("deepspeed.runtime.", "deepspeed.utils.")) and not is_layer


def innermost_home(model: torch.nn.Module, method: str) -> tuple[dict[str, Any], str]:
    """The table and key through which a method is called, once any hooks have run.

    accelerate's and diffusers' hooks replace `forward`, and put back what they found whenever they are renewed. Only
    what lies under them outlasts that, and there the weights have already been brought to the device.
    """
    attributes, homes = vars(model), []
    if method == "forward" and "_hf_hook" in attributes and "_old_forward" in attributes:
        homes.append((attributes, "_old_forward"))
    if method == "forward" and (links := getattr(attributes.get("_diffusers_hook"), "_fn_refs", None)):
        homes.append((vars(links[0]), "forward" if links[0].original_forward is None else "original_forward"))
    return min(homes, key=lambda home: _wrapping_depth(home[0][home[1]]), default=(attributes, method))


def _wrapping_depth(function: object) -> int:
    return 1 + _wrapping_depth(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def entry_points(model: torch.nn.Module) -> tuple[str, ...]:
    """The methods through which hosts call the model. Pipelines call a VAE's `encode` and `decode` directly."""
    names = ("forward", "encode", "decode") if is_autoencoder(model) else ("forward",)
    return tuple(name for name in names if hasattr(type(model), name))


def is_library_code(code: types.CodeType) -> bool:
    """Of Python itself, the methods that it writes for a dataclass included, or of one of _LIBRARIES."""
    # transformers adds this to nn.Module as it builds its first model, and uses it only to initialise weights.
    if code.co_name == "smart_apply" and code.co_filename.endswith(os.path.join("transformers", "modeling_utils.py")):
        return True
    return _is_library_file(code.co_filename) or _is_written_for_a_dataclass(code)


def _is_written_for_a_dataclass(code: types.CodeType) -> bool:
    if name := getattr(code, "co_qualname", ""):
        return name.startswith("__create_fn__.")
    # Python 3.10 keeps no qualified name. There, each such method starts on the second line of a text of its own.
    is_nested_in_a_text = code.co_filename == "<string>" and bool(code.co_flags & inspect.CO_NESTED)
    return is_nested_in_a_text and code.co_firstlineno == 2 and code.co_name.startswith("__")


@functools.lru_cache(maxsize=4096)
def _is_library_file(path: str) -> bool:
    standard_name = path.removeprefix(os.path.dirname(functools.__file__) + os.sep).partition(os.sep)[0]
    if path.startswith("<frozen ") or (
        os.path.isabs(path) and standard_name.removesuffix(".py") in sys.stdlib_module_names
    ):
        return True
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return path.startswith(tuple(file.removesuffix("__init__.py") for file in files if file))
