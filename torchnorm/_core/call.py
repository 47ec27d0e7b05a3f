"""The named values that describe one call. The native code reads them by these names too."""

from typing import Any, NamedTuple

from torch import Tensor

# make(Operands, (input, weight, ...)), with every field, spares the constructor's Python. On a
# small input a step's time goes by the number of Python calls.
make: Any = tuple.__new__


class Operands(NamedTuple):
    """activation(norm(input + offset) * weight + bias + residual), where `mask` is True."""

    input: Tensor
    # By channel. With groups both may have a row for each sample, in float32 or float64.
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    slopes: Tensor | None = None  # PReLU's: one, or one for each channel
    # A convolution's bias, by channel. Only for a call whose own statistics cancel it.
    offset: Tensor | None = None
    mask: Tensor | None = None  # past the checks, it has a channel axis of size 1


class Ranks(NamedTuple):
    """The processes that share their statistics."""

    group_name: str
    size: int


class Settings(NamedTuple):
    eps: float
    batch_statistics: bool = True  # else the running ones normalise
    groups: int | None = None  # of each sample's channels. BatchNorm has none.
    channel_dim: int = 1
    activation: str = "identity"
    parameter: float = 0.0  # of the activation: LeakyReLU's slope, or ELU's alpha
    ranks: Ranks | None = None

    def without_activation(self) -> "Settings":
        return self._replace(activation="identity", parameter=0.0)


class Running(NamedTuple):
    """What a call with batch statistics updates, and one without reads."""

    mean: Tensor | None = None
    var: Tensor | None = None
    batches: Tensor | None = None
    momentum: float | None = 0.0  # None averages over `batches`


UNTRACKED = Running()


class Call(NamedTuple):
    operands: Operands
    settings: Settings
    running: Running = UNTRACKED


class ResidualNorm(NamedTuple):
    """A BatchNorm whose statistics are known, which the kernel applies to the residual."""

    statistics: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class Saved(NamedTuple):
    """What the backward pass reads. Whatever it can do without is None."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    slopes: Tensor | None
    mask: Tensor | None
    rectified: Tensor | None  # a ReLU's output, in place of gates
    # A row of (count, mean, biased variance) for each channel, or for each group of each sample.
    # They are float64, or the same bits as int64.
    statistics: Tensor
    # A bit for each element, in memory order, set where a piecewise-linear activation is closed.
    gates: Tensor | None = None
    channels_last: bool = False  # the memory order of the gates
    bias_like_weight: bool = False  # in shape and dtype, so its gradient is allocated alike


class Wanted(NamedTuple):
    """Which of the Gradients are."""

    input: bool = False
    weight: bool = False
    bias: bool = False
    residual: bool = False
    slopes: bool = False
    offset: bool = False
    totals: bool = False


class Gradients(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    slopes: Tensor | None = None
    offset: Tensor | None = None
    # For each row of the statistics, the float64 sums that the input's gradient depends on: of the
    # gradient times the weight, and of that times the standardised input. Ranks add them up.
    totals: Tensor | None = None
