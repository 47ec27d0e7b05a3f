"""Swaps the layers of an existing model for torchnorm's, and back."""

import warnings
from typing import Any, NamedTuple

from torch import nn

from torchnorm import optimization
from torchnorm.layers import families
from torchnorm.layers.base import Layer
from torchnorm.layers.families import Model


def convert(model: Model, *, sync: bool = False, process_group: Any = None) -> Model:
    """Turns the model's normalisation layers into torchnorm's, in place, and returns it.

    Layers are matched by exact type: torch's BatchNorm, GroupNorm and InstanceNorm, torchvision's
    FrozenBatchNorm2d, and timm's layers that hold an activation, which is then fused.
    `report(model)` says why any other layer was left. If all were, this warns.

    Args:
        sync: make every BatchNorm a SyncBatchNorm, and take over nn.SyncBatchNorm layers too.
        process_group: the ranks to synchronise. By default a layer keeps the group that it has,
            and one that has none uses all ranks.
    """
    if sync:
        families.synchronise(model, process_group)
    elif process_group is not None:
        raise ValueError(f"process_group needs sync=True, got sync={sync!r}")
    for _, layer in families.named_layers(model):
        family = families.of(layer)
        if family and family.plain and type(layer) is family.stock and not families.obstacle(layer):
            families.become(layer, family.plain)
    entries = report(model)
    if not any(entry.converted for entry in entries):
        why = f":\n{entries!r}" if entries else ": the model has no normalisation layer"
        warnings.warn(f"torchnorm.convert converted nothing{why}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `optimize`, in place, and returns the model.

    A layer that convert(sync=True) made from a BatchNorm becomes that BatchNorm again. If any layer
    has no class to go back to, this raises and changes nothing.
    """
    changes = []
    for name, layer in families.named_layers(model):
        if not isinstance(layer, Layer):
            continue
        family, obstacle = families.of(layer), families.obstacle(layer)
        if obstacle or family is None or family.stock is None:
            reason = obstacle or "torch has no BatchNorm for any rank; use BatchNorm1d, 2d or 3d"
            raise TypeError(f"cannot revert {name}, a {type(layer).__name__}: {reason}")
        changes.append((layer, family.stock))
    optimization.undo(model)
    for layer, stock in changes:
        families.become(layer, stock)
        if not isinstance(layer, nn.SyncBatchNorm):
            vars(layer).pop("process_group", None)
    return model


class Entry(NamedTuple):
    name: str
    kind: type
    converted: bool
    note: str  # what is fused into it, or why it is not converted


class Report(tuple[Entry, ...]):
    """An Entry for each normalisation layer. It prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (e.name, f"{e.kind.__module__.partition('.')[0]}.{e.kind.__name__}", e.note)
            for e in self
        ]
        names, kinds = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        lines = [f"{name:{names}}  {kind:{kinds}}  {note}".rstrip() for name, kind, note in rows]
        total = f"{sum(e.converted for e in self)} of {len(self)} normalisation layers converted"
        if fused := sum(e.note.startswith("fused with") for e in self):
            total += f", and {fused} fused by optimize"
        return "\n".join([*lines, total])


def report(model: nn.Module) -> Report:
    """Which of the model's normalisation layers are torchnorm's, and why each other one is not.

    After `optimize` and a call, it says what was fused into each, or why not.
    """
    layers, fusions = families.named_layers(model), optimization.fusion_notes(model)
    return Report(
        Entry(name, type(layer), isinstance(layer, Layer), fusions.get(layer) or _note(layer))
        for name, layer in layers
    )


def _note(layer: nn.Module) -> str:
    if isinstance(layer, Layer):
        return getattr(layer, "fusion_note", str)()
    call = "convert(model, sync=True)" if isinstance(layer, nn.SyncBatchNorm) else "convert(model)"
    return families.obstacle(layer) or f"{call} would convert it"
