"""torchvision's frozen BatchNorm, converted."""

from torchvision.ops import misc

from torchnorm.layers import families, frozen_batch_norm


class FrozenBatchNorm2d(frozen_batch_norm.FrozenBatchNorm2d, misc.FrozenBatchNorm2d):
    """Still one of torchvision's, which its detection models and timm's unfreezing look for."""

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        misc.FrozenBatchNorm2d.__init__(self, num_features, eps)
        self._set_up()


families.add(misc.FrozenBatchNorm2d, FrozenBatchNorm2d)
