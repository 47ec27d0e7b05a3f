"""Models of other frameworks, with random weights. Each takes one tensor and returns one.

A framework is imported only when its model is built, with its downloads and telemetry turned off.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0"
)


class Adapter(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


def faster_rcnn(tiny: bool = False) -> nn.Module:
    """As it is fine-tuned, with frozen norms. In training it returns its losses."""
    from torchvision import models, ops
    from torchvision.models.detection import FasterRCNN, backbone_utils

    depths, width = ([1, 1, 1, 1], 4) if tiny else ([3, 4, 6, 3], 64)
    body = models.ResNet(
        models.resnet.Bottleneck, depths, width_per_group=width, norm_layer=ops.FrozenBatchNorm2d
    )
    for name, layer in body.named_modules():
        if name.endswith("bn3"):  # or a body whose norms have no statistics yet overflows
            layer.weight.fill_(0.1)
    for stage in (body.conv1, body.layer1):
        stage.requires_grad_(False)
    stages = {f"layer{number}": str(number - 1) for number in (1, 2, 3, 4)}
    backbone = backbone_utils.BackboneWithFPN(body, stages, [256, 512, 1024, 2048], 4 * width)
    side, boxes = (64, 8) if tiny else (256, 32)
    model = FasterRCNN(backbone, 3, min_size=side, max_size=side, box_batch_size_per_image=boxes)

    def call(model: Any, x: Tensor) -> Tensor:
        if not model.training:
            return torch.cat([found["scores"] for found in model(list(x))])
        target = {"boxes": x.new_tensor([[4, 8, 40, 50]]), "labels": x.new_ones(1).long()}
        return torch.stack(list(model(list(x), [target] * len(x)).values()))

    return Adapter(model, call)


def detr(tiny: bool = False) -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    body: Any = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}
    head: Any = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    head |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    backbone = ResNetConfig(**{"out_features": ["stage4"], **(body if tiny else {})})
    config = DetrConfig(backbone_config=backbone, dropout=0.0, **(head if tiny else {}))
    return Adapter(DetrForObjectDetection(config), lambda model, x: model(x).logits)


def monai_unet(tiny: bool = False) -> nn.Module:
    from monai.networks.nets import UNet

    widths = (4, 6, 8) if tiny else (16, 32, 64, 128, 256)
    return UNet(3, 1, 2, widths, [2] * (len(widths) - 1), num_res_units=2)


def dynunet(tiny: bool = False) -> nn.Module:
    from monai.networks.nets import DynUNet

    widths = [4, 6, 8] if tiny else [32, 64, 128, 256]
    strides = [1] + [2] * (len(widths) - 1)
    return DynUNet(3, 1, 2, [3] * len(widths), strides, strides[1:], widths, res_block=tiny)


def diffusion_unet(tiny: bool = False) -> nn.Module:
    from diffusers import UNet2DModel

    widths = (8, 16) if tiny else (64, 128, 128)
    plain = len(widths) - 1
    model: Any = UNet2DModel(
        block_out_channels=widths,
        down_block_types=("DownBlock2D",) * plain + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * plain,
        layers_per_block=1,
        norm_num_groups=4 if tiny else 32,
        resnet_time_scale_shift="scale_shift",
    )
    return Adapter(model, lambda model, x: model(x, torch.arange(len(x), device=x.device)).sample)


def yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    def call(model: Any, x: Tensor) -> Tensor:
        found = model(x)
        return torch.cat([found["boxes"], found["scores"]], 1) if model.training else found[0]

    return Adapter(DetectionModel("yolov8n.yaml", verbose=False), call)
