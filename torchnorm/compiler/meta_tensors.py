"""MONAI's MetaTensor, which its loaders yield and Dynamo cannot trace.

It only hands its metadata on from each operation's inputs to its outputs. So a graph is given plain
tensors, and counts as one operation.
"""

from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

from torchnorm._core import compat


def among(args: tuple[Any, ...]) -> list[Tensor]:
    return [
        value
        for value in args
        if type(value).__name__ == "MetaTensor" and type(value).__module__.startswith("monai.")
    ]


def strip(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.as_tensor() if among((value,)) else value for value in args)


def hand_on(sources: list[Tensor], result: Any) -> Any:
    def wrap(leaf: Any) -> Any:
        if type(leaf) is not Tensor:
            return leaf
        return handle_torch_function(lambda *_: leaf, sources, *sources)

    return compat.map_leaves(wrap, result)
