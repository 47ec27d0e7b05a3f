"""The stored format, which docs/scalers.md describes. Every version must stay readable.

All of it is tensors, which every checkpoint format can hold.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchnorm.scalers._inputs import Names

VERSION = 2
HEADER_KEYS = ("format_version", "header")
# For each tensor of a fit, a letter per axis. Axes with the same letter have the same size.
Shapes = Mapping[str, str]


def header(kind: str, settings: Mapping[str, Any], names: Names) -> dict[str, Tensor]:
    text = json.dumps({"scaler": kind, "settings": settings, "feature_names": names})
    return {
        "format_version": torch.tensor(VERSION, device="cpu"),
        "header": torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu"),
    }


def read(
    state: Mapping[str, Tensor], kind: str, settings: Mapping[str, Any], shapes: Shapes
) -> tuple[dict[str, Tensor], Names]:
    """The fit and the features' names. Raises ValueError if they do not suit this scaler."""
    version = int(state.get("format_version", VERSION))
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"format_version must be at most {VERSION}, got {version}; upgrade torchnorm to load "
            "this fit"
        )
    if "header" in state:
        stored = json.loads(bytes(state["header"].byte().tolist()))
        if stored["scaler"] != kind:
            raise ValueError(f"the stored fit must be a {kind}'s, got a {stored['scaler']}'s")
        for name, value in settings.items():
            if json.dumps(stored["settings"][name]) != json.dumps(value):
                raise ValueError(
                    f"the fit was stored with {name}={stored['settings'][name]!r}, and this "
                    f"{kind} has {name}={value!r}; construct it with the stored value"
                )
    if missing := [key for key in (*HEADER_KEYS, *shapes) if key not in state]:
        raise ValueError(f"the stored fit lacks {', '.join(missing)}")

    fit = {key: state[key].detach() for key in shapes}
    if (
        version == 1 and "resolution" in fit and fit["resolution"].dim() == 0
    ):  # one for all features
        fit["resolution"] = fit["resolution"].expand(fit["samples"].shape)
    fitted = any(tensor.numel() for tensor in fit.values())
    sizes: dict[str, int] = {}
    for key, tensor in fit.items():
        require_float64(key, tensor)
        axes = zip(shapes[key], tensor.shape, strict=False)
        agrees = all(sizes.setdefault(letter, size) == size for letter, size in axes)
        if fitted and not (agrees and tensor.dim() == len(shapes[key])):
            raise ValueError(f"{key} has shape {tuple(tensor.shape)}, unlike the rest of the fit")
    return fit, stored["feature_names"]


def require_float64(key: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.float64:
        raise ValueError(
            f"{key} must be torch.float64, got {tensor.dtype}; cast the model, which spares the "
            "fit, and not its state dict or its buffers"
        )
