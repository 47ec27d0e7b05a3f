"""Which classes a layer can move between, and moving it.

A layer is converted by changing its class. It stays the same object, so its parameters, buffers,
hooks and flags, and every reference to it, stay as they were.
"""

import warnings
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchnorm import integrations
from torchnorm._core import compat
from torchnorm.layers.base import FX_LEAF, HALF, STATISTICS, Layer

Model = TypeVar("Model", bound=nn.Module)
_TORCH_NORMS = (compat.BatchNormBase, compat.InstanceNormBase, nn.GroupNorm)


class Family(NamedTuple):
    stock: type | None  # torch's, or another library's
    plain: type | None
    synchronised: type | None


FAMILIES: list[Family] = []  # each layer's module adds its own


def add(stock: type | None, plain: type | None, synchronised: type | None = None) -> None:
    FAMILIES.append(Family(stock, plain, synchronised))


def of(layer: nn.Module) -> Family | None:
    return next((family for family in FAMILIES if type(layer) in family), None)


def obstacle(layer: nn.Module) -> str | None:
    """Why the layer's class cannot be changed."""
    if isinstance(layer, torch.jit.ScriptModule):
        return "compiled by TorchScript; convert the model before scripting or tracing it"
    if isinstance(layer, LazyModuleMixin):
        return "a lazy layer; run the model once first"
    if of(layer) is None:
        if _is_of_a_family(layer):
            return "a subclass, which may have a forward of its own"
        return "not a BatchNorm, GroupNorm or InstanceNorm of torch's, torchvision's or timm's"
    if "forward" in vars(layer):
        return "its forward has been replaced on the instance"
    return None


def _is_of_a_family(module: nn.Module) -> bool:
    stocks = (family.stock for family in FAMILIES if family.stock)
    return isinstance(module, (Layer, *_TORCH_NORMS, *stocks))


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each normalisation layer once, of whatever kind."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    integrations.load_layers()

    def is_norm(module: nn.Module) -> bool:
        name = getattr(module, "original_name", type(module).__name__)  # TorchScript's
        return _is_of_a_family(module) or ("Norm" in name and next(module.children(), None) is None)

    return [(name or "(model)", layer) for name, layer in model.named_modules() if is_norm(layer)]


def become(layer: Any, kind: type) -> None:
    layer.__class__ = kind
    if issubclass(kind, Layer):
        layer._set_up()
        return
    for key in FX_LEAF:
        vars(layer).pop(key, None)
    # torch's layers want their statistics in the dtype of their weight.
    buffers, weight = compat.own_buffers(layer), layer.weight
    for name in STATISTICS:
        if buffers.get(name) is not None and weight is not None and weight.dtype in HALF:
            buffers[name] = buffers[name].to(weight.dtype)


def synchronise(model: Model, process_group: Any) -> Model:
    """The part of convert(model, sync=True) that concerns BatchNorm."""
    layers = [(name, m) for name, m in named_layers(model) if isinstance(m, compat.BatchNormBase)]
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f"process_group must be a group that this rank is a member of, got {process_group!r}"
        )
    left = [
        f"{name} ({cause})"
        for name, layer in layers
        if (cause := obstacle(layer)) and not hasattr(layer, "process_group")
    ]
    if left:
        warnings.warn(f"these layers will not be synchronised: {'; '.join(left)}", stacklevel=3)
    for _, layer in layers:
        family = of(layer)
        if family and family.synchronised and not obstacle(layer):
            become(layer, family.synchronised)
            if process_group is not None or "process_group" not in vars(layer):
                vars(layer)["process_group"] = process_group
    return model
