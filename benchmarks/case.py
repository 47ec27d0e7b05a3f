"""One thing to time, and the calls that do it in torchnorm and in torch."""

import importlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchnorm
from torchnorm import tuning

Step = Callable[[], tuple[Tensor, ...]]
Forward = Callable[[Tensor], Tensor]
STRATEGIES = (*tuning.STRATEGIES, "any")
KINKS = {"relu": (0,), "leaky_relu": (0,), "prelu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
# What each mode does: (batch statistics, backward).
MODES = {
    "train": (True, True),
    "forward": (True, False),
    "frozen": (False, True),
    "eval": (False, False),
}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"  # or "channels_last", or "last_axis" for channel_dim=-1
    mode: str = "train"
    groups: int = 0
    activation: str | None = None
    residual: bool = False
    masked: bool = False
    foreign_grad: bool = False  # the gradient comes in the other layout
    functional: bool = False  # both sides call functions, not layers
    instance: bool = False  # InstanceNorm, for which `groups` is the number of channels
    frozen_layer: bool = False  # FrozenBatchNorm2d against torchvision's, in mode "frozen"
    modulated: bool = False  # a scale and a shift for each sample and channel

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def floor_bytes(self) -> int:
        """Each tensor read or written once."""
        return self.nbytes * (5 + 2 * self.residual if MODES[self.mode][1] else 2 + self.residual)

    @property
    def layer(self) -> str:
        if self.groups:
            return "InstanceNorm" if self.instance else "GroupNorm"
        return "FrozenBatchNorm" if self.frozen_layer else "BatchNorm"

    @property
    def kind(self) -> str:
        extras = (
            ["scale", "shift"] * self.modulated
            + ["add"] * self.residual
            + [self.activation] * bool(self.activation)
            + ["mask"] * self.masked
        )
        name = " + ".join([self.layer, *map(str, extras)])
        notes = ["foreign gradient"] * self.foreign_grad + ["functional"] * self.functional
        return ", ".join([name, self.mode, *notes])

    def __str__(self) -> str:
        groups = f" /{self.groups}" if self.layer == "GroupNorm" else ""
        return f"{'x'.join(map(str, self.shape))}{groups} {str(self.dtype)[6:]} {self.layout}"


class Workload:
    """A case's tensors. On a GPU, calls rotate through enough copies of them to miss the L2."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.channel_dim = -1 if case.layout == "last_axis" else 1
        last = case.layout == "channels_last"
        copies = 1
        if device.type == "cuda":
            cache = torch.cuda.get_device_properties(device).L2_cache_size
            copies = min(1 + 2 * cache // case.nbytes, 16)
        backward = MODES[case.mode][1]
        self.inputs = [self._tensor(last).add_(0.5).requires_grad_(backward) for _ in range(copies)]
        self.grads = [
            self._tensor(last != case.foreign_grad) if backward else x for x in self.inputs
        ]
        self.residual = self._tensor(last).requires_grad_(backward) if case.residual else None
        self.scale = self.shift = self.mask = None
        if case.modulated:
            size = (2, case.shape[0], case.shape[self.channel_dim])
            drawn = (torch.rand(size, device=device) + 0.5).to(case.dtype)
            self.scale, self.shift = (t.clone().requires_grad_(backward) for t in drawn)
        if case.masked:  # sequences of half to full length
            positions = self.inputs[0].select(self.channel_dim, 0).shape
            lengths = torch.randint(positions[-1] // 2, positions[-1] + 1, (*positions[:-1], 1))
            self.mask = (torch.arange(positions[-1]) < lengths).to(device)

    def _tensor(self, last: bool) -> Tensor:
        shape = self.case.shape
        values = torch.empty(math.prod(shape), dtype=self.case.dtype, device=self.device)
        # Random numbers are slow to make; a period that is prime does as well.
        period = torch.randn(min(len(values), 1_000_003), device=self.device).to(values.dtype)
        for part in values.split(len(period)):
            part.copy_(period[: len(part)])
        return (
            values.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
            if last
            else values.view(shape)
        )

    def _layer(self, package: Any, dtype: torch.dtype | None = None) -> nn.Module:
        case, channels = self.case, self.case.shape[self.channel_dim]
        if case.frozen_layer:
            # torchvision's layer gives the dtype of its buffers, so they get the input's.
            source = importlib.import_module("torchvision.ops") if package is nn else package
            return source.FrozenBatchNorm2d(channels).to(self.device, dtype or case.dtype)
        dtype = dtype or torch.promote_types(case.dtype, torch.float32)
        if case.instance:
            kind = getattr(package, f"InstanceNorm{len(case.shape) - 2}d")
            return kind(channels, affine=True, device=self.device, dtype=dtype)
        if case.groups:
            # torch's CUDA GroupNorm does not mix dtypes.
            dtype = dtype if self.device.type == "cpu" or dtype == torch.float64 else case.dtype
            return package.GroupNorm(case.groups, channels, device=self.device, dtype=dtype)
        rank = 1 if package is nn and case.masked else max(len(case.shape) - 2, 1)
        layer = getattr(package, f"BatchNorm{rank}d")(channels, device=self.device, dtype=dtype)
        return layer.train(MODES[case.mode][0]).requires_grad_(case.mode != "frozen")

    def _prelu(self, dtype: torch.dtype) -> nn.PReLU | None:
        if self.case.activation != "prelu":
            return None
        return nn.PReLU(self.case.shape[self.channel_dim], device=self.device, dtype=dtype)

    def _interface(self, layer: Any, functions: Any) -> Callable[..., Tensor]:
        if not self.case.functional:
            return layer
        affine = {"weight": layer.weight, "bias": layer.bias}
        if self.case.instance:
            return partial(functions.instance_norm, **affine)
        if self.case.groups:
            return partial(functions.group_norm, num_groups=self.case.groups, **affine)
        running = {"running_mean": layer.running_mean, "running_var": layer.running_var}
        return partial(functions.batch_norm, **running, **affine, training=layer.training)

    def ours(self, wrap: Callable[[Forward], Forward] = lambda f: f) -> Step:
        layer, prelu = self._layer(torchnorm), self._prelu(self.case.dtype)
        norm = self._interface(layer, torchnorm.functional)
        keywords = {
            "activation": prelu or self.case.activation,
            "scale": self.scale,
            "shift": self.shift,
            "residual": self.residual,
            "mask": self.mask,
            "channel_dim": None if self.channel_dim == 1 else self.channel_dim,
        }
        given = {name: value for name, value in keywords.items() if value is not None}
        return self._step([layer, prelu], wrap(lambda x: norm(x, **given)))

    def torchs(self, wrap: Callable[[Forward], Forward] = lambda f: f, exact: bool = False) -> Step:
        """As a careful user writes it, in place where allowed. `exact` computes in float64."""
        layer = self._layer(nn, torch.float64 if exact else None)
        name, residual, mask, axis = (
            self.case.activation,
            self.residual,
            self.mask,
            self.channel_dim,
        )
        prelu = self._prelu(torch.float64 if exact else self.case.dtype)
        norm, activation = self._interface(layer, F), prelu or (getattr(F, name) if name else None)
        if exact and self.case.instance:
            # On a channels_last batch of one, torch's InstanceNorm has a wrong gradient.
            channels = self.case.groups
            norm = layer = nn.GroupNorm(channels, channels, device=self.device, dtype=torch.float64)
        options = {"inplace": True} if name in ("relu", "leaky_relu") else {}
        scale, shift = self.scale, self.shift

        def forward(x: Tensor) -> Tensor:
            x = x.double() if exact else x
            if mask is not None:
                rows = x.movedim(axis, -1)
                z = torch.zeros_like(rows).index_put_((mask,), norm(rows[mask])).movedim(-1, axis)
            else:
                z = norm(x) if axis == 1 else norm(x.movedim(-1, 1)).movedim(1, -1)
            if scale is not None and shift is not None:
                planes = (..., *[None] * (z.dim() - 2))
                z = (z * scale[planes]).add_(shift[planes])
            if residual is not None:
                z += residual
            if exact and name and x.requires_grad:
                # Rounding may put a value on either side of a kink, so these get no gradient.
                for kink in KINKS.get(name, ()):
                    self.grads[0].masked_fill_((z.detach() - kink).abs_() < 1e-5, 0)
            return activation(z, **options) if activation else z

        return self._step([layer, prelu], wrap(forward))

    def _step(self, modules: list[nn.Module | None], forward: Forward) -> Step:
        """Returns the output, then the gradients."""
        parameters = [p for module in modules if module for p in module.parameters()]
        tensors = (self.residual, self.scale, self.shift, *parameters)
        others = [t for t in tensors if t is not None and t.requires_grad]
        turns = itertools.cycle(zip(self.inputs, self.grads, strict=True))

        def with_backward() -> tuple[Tensor, ...]:
            x, grad = next(turns)
            y = forward(x)
            return y, *torch.autograd.grad(y, [x, *others], grad)

        @torch.no_grad()
        def without() -> tuple[Tensor, ...]:
            return (forward(next(turns)[0]),)

        return with_backward if MODES[self.case.mode][1] else without

    def ours_by_strategy(self) -> dict[str, Step]:
        """Each CUDA strategy that can run one of the passes, and the planner's pick of all."""

        def eligible(name: str) -> bool:
            call: dict[str, Any] = {
                "groups": self.case.groups,
                "masked": self.case.masked,
                "channel_dim": self.channel_dim,
            }
            with tuning.strategy(name):
                return name in (
                    tuning.plan(self.inputs[0], backward=b, **call).strategy for b in (False, True)
                )

        names = list(filter(eligible, STRATEGIES))
        return {name: tuning.strategy(name)(self.ours()) for name in [*names, "any"] if names}

    def floor(self) -> Step:
        """A copy, and an add if there is a backward pass, into memory that is already there."""
        turns = itertools.cycle(
            [(x.detach(), *(x.detach().clone() for _ in range(3))) for x in self.inputs]
        )

        def step() -> tuple[Tensor, ...]:
            x, other, copied, added = next(turns)
            copied.copy_(x)
            return (torch.add(x, other, out=added),) if MODES[self.case.mode][1] else ()

        return step

    def check(self, step: Step | None = None) -> None:
        """Our output and input gradient against torch's layer in float64. `step` must be unused."""
        rounding = torch.finfo(self.case.dtype).eps
        exact = self.torchs(exact=True)()
        for name, actual, expected in zip(
            ("output", "gradient"), (step or self.ours())(), exact, strict=False
        ):
            actual, expected = actual.detach().float(), expected.detach().float()
            if not ((actual - expected).abs_() <= expected.abs().mul_(rounding).add_(1e-4)).all():
                raise AssertionError(f"{self.case.kind}, {self.case}: the {name} is wrong")
