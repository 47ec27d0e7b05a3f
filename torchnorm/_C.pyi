from collections.abc import Sequence
from typing import Any

from torch import Tensor

activations: list[str]
strategies: list[str]
compiler: str
cuda_architectures: str

def ask_for_huge_pages(address: int, bytes: int) -> None: ...
def serves_scalers() -> bool: ...
def forward_into(*arguments: Any) -> bool: ...
def backward_into(*arguments: Any) -> bool: ...
def transpose_into(source: Tensor, target: Tensor, /) -> bool: ...
def expect_collectives() -> None: ...
def load_backend(cuda: bool, path: str) -> None: ...
def exchange_strategy(strategy: int, /) -> int: ...
def plan(
    cuda: bool,
    device: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    element_bytes: int,
    channel_dim: int,
    groups: int,
    masked: bool,
    backward: bool,
    /,
) -> dict[str, Any]: ...
