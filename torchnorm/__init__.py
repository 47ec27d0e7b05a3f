"""Fused normalisation layers for PyTorch, on C++ and CUDA kernels."""

import torch  # noqa: F401  (the native module links against its libraries)

from torchnorm import functional, integrations, tuning
from torchnorm.conversion import convert, report, revert
from torchnorm.layers.batch_norm import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d
from torchnorm.layers.frozen_batch_norm import FrozenBatchNorm2d
from torchnorm.layers.group_norm import GroupNorm
from torchnorm.layers.instance_norm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from torchnorm.layers.sync_batch_norm import SyncBatchNorm
from torchnorm.optimization import optimize
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening

__version__ = "0.2.0"

__all__ = [
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "FrozenBatchNorm2d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "MinMaxScaler",
    "StandardScaler",
    "SyncBatchNorm",
    "Whitening",
    "convert",
    "functional",
    "optimize",
    "report",
    "revert",
    "tuning",
]

integrations.watch_for_opacus()
