"""What all the layers share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchnorm._core import compat

# torch.fx keeps a module whole only if its __module__ starts with "torch.nn", and tracing through a
# layer would freeze its training flag. Set on the instance, this does not disturb pickle.
FX_LEAF = {"__module__": "torch.nn.modules"}

HALF = (torch.float16, torch.bfloat16)
STATISTICS = ("running_mean", "running_var")

if TYPE_CHECKING:
    from torchnorm._core.activations import Activation as ActivationArgument
else:  # TorchScript reads forward's signature, and has no nn.Module type
    ActivationArgument = str | None


class Layer(nn.Module):
    if TYPE_CHECKING:  # TorchScript would read these
        weight: Any
        bias: Any

    def _set_up(self, bias: bool = True) -> None:
        """`bias=False` is done here because older releases of torch do not have it."""
        self.__dict__.update(FX_LEAF)
        if not bias:
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        # Every flow of torch.ao.quantization starts so, and then matches layers by exact type.
        if name == "qconfig" and value is not None:
            raise TypeError(
                f"quantisation would not recognise torchnorm's {type(self).__name__}, and would "
                "build another graph than for torch's: call torchnorm.revert(model) first"
            )
        super().__setattr__(name, value)


class TrackingLayer(Layer):
    """A layer with running statistics, which stay float32 when it is given a half type.

    In bfloat16 a small update rounds to nothing, and in float16 a large variance overflows.
    """

    def _set_up(self, bias: bool = True) -> None:
        super()._set_up(bias)
        self._widen_statistics()

    def _widen_statistics(self) -> None:
        buffers = compat.own_buffers(self)
        for name in STATISTICS:
            if buffers.get(name) is not None and buffers[name].dtype in HALF:
                buffers[name].data = buffers[name].data.float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        statistics = [compat.own_buffers(self).get(name) for name in STATISTICS]

        def spare_statistics(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype in HALF and any(tensor is statistic for statistic in statistics):
                return tensor.to(result.device, torch.float32)
            return result

        return super()._apply(spare_statistics, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for key in (prefix + name for name in STATISTICS):  # they may be assigned, and not copied
            if getattr(state_dict.get(key), "dtype", None) in HALF:
                state_dict[key] = state_dict[key].float()
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._widen_statistics()


def like_statistics(parameter: Tensor | None, statistic: Tensor | None) -> Tensor | None:
    """For TorchScript, where the layer is torch's operator, which wants them in one dtype."""
    if parameter is None or statistic is None:
        return parameter
    return parameter.to(statistic.dtype)


def refuse_under_opacus(weight: Tensor | None) -> None:
    """For a call with more arguments than the input. Opacus would not see them."""
    if hasattr(weight, "_forward_counter"):
        raise RuntimeError(
            "Opacus finds per-sample gradients for layer(x) alone, so they would be wrong with "
            "torchnorm's call arguments: apply the activation and the rest after the layer"
        )


def require_plain_call(
    activation: ActivationArgument, tensors: list[Tensor | None], channel_dim: int
) -> None:
    """Under torch.jit.script a layer is torch's, which must not drop these silently."""
    plain = activation is None and channel_dim == 1
    for tensor in tensors:
        plain = plain and tensor is None
    if not plain:
        raise ValueError(
            "torch.jit.script takes only layer(x); use torch.export or torch.jit.trace for "
            "activation, residual, mask, channel_dim, scale and shift"
        )
