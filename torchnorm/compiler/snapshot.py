"""A copy that a compiler can neither leave out nor make again later, as it may a clone."""

import torch
from torch import Tensor

from torchnorm._core import compat


@torch.library.custom_op("torchnorm::snapshot", mutates_args=())
def _opaque_clone(tensor: Tensor) -> Tensor:
    return tensor.clone()


_opaque_clone.register_fake(torch.clone)
_opaque_clone.register_autograd(lambda _, grad: grad)


def snapshot(tensor: Tensor) -> Tensor:
    return _opaque_clone(tensor) if compat.is_traced(tensor) else tensor.clone()
