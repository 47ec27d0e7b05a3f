"""Has Opacus refuse, fix and differentiate our layers as it does torch's.

A BatchNorm mixes the samples of a batch, so training one would void the privacy guarantee.
"""

from typing import Any

from opacus.grad_sample import GradSampleModule, register_grad_sampler
from opacus.validators import ModuleValidator, register_module_fixer, register_module_validator
from torch import nn

from torchnorm.layers import families


def _register(ours: type, stock: type) -> None:
    def fix(layer: nn.Module, **options: Any) -> nn.Module:
        families.become(layer, stock)  # Opacus works on a copy of the model
        return ModuleValidator.FIXERS[stock](layer, **options)

    if stock in ModuleValidator.VALIDATORS:
        register_module_validator(ours)(ModuleValidator.VALIDATORS[stock])
    if stock in ModuleValidator.FIXERS:
        register_module_fixer(ours)(fix)
    if stock in GradSampleModule.GRAD_SAMPLERS:
        register_grad_sampler(ours)(GradSampleModule.GRAD_SAMPLERS[stock])


for _stock, *_ours in families.FAMILIES:
    for _kind in filter(None, _ours):
        _register(_kind, _stock or nn.SyncBatchNorm)  # which also takes any rank
