import enum
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchnorm._core.call import Operands, ResidualNorm, Running, Saved, Settings, Wanted

is_piecewise: dict[str, bool]
strategies: list[str]
compiler: str
cuda_architectures: str
spare_gate_bytes: int

class Reason(enum.Enum):
    TYPE = ...
    DEVICE = ...
    DTYPE = ...
    SHAPE = ...
    LAYOUT = ...
    VALUE = ...
    FREED = ...

class Refusal(RuntimeError):
    reason: Reason
    argument: str

def forward(
    operands: Operands,
    settings: Settings,
    running: Running,
    output: bool,
    statistics: bool,
    gates: bool,
    overwrites: bool,
    checked: bool,
    gathered: Tensor | None,
    rebuilt_from: Tensor | None,
    residual_norm: ResidualNorm | None,
    /,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...
def backward(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    grad: Tensor,
    other_grad: Tensor | None,
    totals: Tensor | None,
    /,
) -> tuple[Tensor | None, ...]: ...
def gates_per_byte(cuda: bool, element_bytes: int, /) -> int: ...
def extremes(input: Tensor, channel_dim: int, /) -> Tensor: ...
def project(
    rows: Tensor, centre: Tensor, matrix: Tensor, shift: Tensor, float32_run: int, /
) -> Tensor: ...
def covariance(rows: Tensor, centre: Tensor, gain: Tensor, /) -> tuple[Tensor, Tensor]: ...
def transpose_into(source: Tensor, target: Tensor, /) -> bool: ...
def serves_scalers() -> bool: ...
def ask_for_huge_pages(address: int, bytes: int) -> None: ...
def load_backend(cuda: bool, path: str) -> None: ...
def obstacle(cuda: bool, device: int) -> str: ...
def expect_collectives() -> None: ...
def exchange_strategy(strategy: int, /) -> int: ...
def time_plans(step: Callable[[], object], /) -> list[list[dict[str, Any]]]: ...
def estimate_plans(works: Tensor, coefficients: Sequence[float], /) -> list[float]: ...
def plan(
    cuda: bool,
    device: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    element_bytes: int,
    channel_dim: int,
    groups: int | None,
    masked: bool,
    backward: bool,
    reads_another: bool,
    gated: bool,
    /,
) -> dict[str, Any]: ...
