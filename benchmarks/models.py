"""Times whole training steps, and their peak memory: stock, and by each way of speeding them up."""

import argparse
import copy
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

import torchnorm
from benchmarks import networks, third_party, timing, traffic
from torchnorm.compiler import backend


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...] = (3, 224, 224)
    batch: int = 16  # on a CPU; a GPU takes 8 times as many


MODELS = {
    "resnet50": Model(torchvision.models.resnet50),
    "densenet121": Model(torchvision.models.densenet121),
    "mobilenet_v2": Model(torchvision.models.mobilenet_v2),
    "mobilenet_v3": Model(torchvision.models.mobilenet_v3_large),
    "efficientnet_b0": Model(functools.partial(timm.create_model, "efficientnet_b0")),
    "regnet_y": Model(torchvision.models.regnet_y_800mf),
    "shufflenet_v2": Model(torchvision.models.shufflenet_v2_x1_0),
    "unet": Model(networks.UNet, (3, 128, 128), 8),
    "dcgan": Model(networks.Generator, (100,), 128),
    "faster_rcnn": Model(third_party.faster_rcnn, (3, 256, 256), 2),
}
# Each needs its framework, so none runs by default.
FRAMEWORK_MODELS = {
    "yolo": Model(third_party.yolo, (3, 320, 320), 8),
    "detr": Model(third_party.detr, (3, 256, 256), 2),
    "monai_unet": Model(third_party.monai_unet, (1, 64, 64, 64), 2),
    "dynunet": Model(third_party.dynunet, (1, 32, 32, 32), 2),
    "diffusion_unet": Model(third_party.diffusion_unet, (3, 32, 32), 8),
}
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.SiLU, nn.GELU, nn.Hardswish)


def delete_norms(model: nn.Module) -> nn.Module:
    """With no norm or activation layer at all: the most that faster ones could save."""
    for name, layer in reversed(list(model.named_modules(remove_duplicate=False))):
        kind = type(layer).__name__
        is_norm = any(family in kind for family in ("BatchNorm", "GroupNorm", "InstanceNorm"))
        if is_norm or isinstance(layer, ACTIVATIONS):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, nn.Identity())
    return model


WAYS: dict[str, Callable[[nn.Module], Any]] = {
    "stock": lambda model: model,
    "converted": torchnorm.convert,
    "optimized": torchnorm.optimize,
    "deleted": delete_norms,
    "inductor": torch.compile,
    "backend": lambda model: torch.compile(model, backend=backend),
    "fused": lambda model: torch.compile(model, backend=backend, options={"inner": "eager"}),
    "folded": fuse,
}


def make_step(
    model: nn.Module, way: str, x: Tensor, arguments: argparse.Namespace
) -> Callable[[], Tensor]:
    """One step of SGD with momentum, or one inference, which returns the loss. The rate is so
    small that a model without its norms does not diverge."""
    model = copy.deepcopy(model).train(not arguments.eval)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-12, momentum=0.9)
    call = WAYS[way](model)

    def step() -> Tensor:
        autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=arguments.autocast)
        with autocast, torch.set_grad_enabled(model.training):
            loss = (call(x).float() - 1).square().mean()
        if model.training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def build(name: str, arguments: argparse.Namespace, samples: int = 0) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    torch.compiler.reset()
    device, (builder, sample, batch) = arguments.device, (MODELS | FRAMEWORK_MODELS)[name]
    batch = samples or arguments.batch or batch * (8 if device.type == "cuda" else 1)
    sample = (sample[0], *(arguments.side or side for side in sample[1:]))
    model, x = builder().to(device), torch.randn(batch, *sample, device=device)
    if arguments.channels_last:
        order = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
        model.to(memory_format=order)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=order) if x.dim() > 3 else x
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # Inductor draws other random numbers, and the losses must agree
    return model, x


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    (model, x), device = build(name, arguments), arguments.device
    steps = {way: make_step(model, way, x, arguments) for way in arguments.ways}
    losses, first = {}, {}
    for way, step in steps.items():
        torch.manual_seed(1)  # a detector samples its boxes
        start = time.perf_counter()
        losses[way] = step().item()
        first[way] = time.perf_counter() - start
    losses.pop("deleted", None)
    tolerance = 1.02 if arguments.autocast else 1.001
    if arguments.compare and max(losses.values()) > min(losses.values()) * tolerance:
        raise SystemExit(f"{name}: the first losses disagree: {losses}")
    seconds = timing.race(steps, device, arguments.seconds, arguments.rounds)
    peaks = {way: timing.peak_bytes(steps[way], device) for way in steps if arguments.memory}
    return {
        "model": name,
        "batch": len(x),
        "first_step_seconds": first,
        "seconds": seconds,
        "peak_bytes": peaks,
    }


def cells(result: dict[str, Any]) -> list[list[str]]:
    seconds, peaks = result["seconds"], result["peak_bytes"]
    base = next(iter(seconds.values()))
    possible = base - seconds.get("deleted", base)
    return [
        [
            f"{result['model']}, batch {result['batch']}",
            way,
            f"{seconds[way] * 1e3:.1f}",
            f"{base / seconds[way]:.2f}",
            f"{(base - seconds[way]) / possible:.0%}" if possible > 0 else "",
            f"{peaks[way] / 1e6:.0f}" if peaks else "",
            f"{result['first_step_seconds'][way]:.1f}",
        ]
        for way in seconds
    ]


def print_bytes(arguments: argparse.Namespace) -> None:
    steps = {
        name: traffic.record(*build(name, arguments, traffic.SAMPLES)) for name in arguments.models
    }
    header = ["model", "way", "GB", "T", "GB beside NCCL", "T beside NCCL"]
    timing.print_table(header, traffic.table(steps, arguments.batch or 256))
    print("\nT is the size of all the norms' inputs together.")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS | FRAMEWORK_MODELS, default=list(MODELS))
    add(
        "--ways",
        nargs="+",
        choices=WAYS,
        default=["stock", "converted", "optimized", "deleted"],
        help="speed-ups are over the first. `deleted` has no norms or activations, `fused` is our "
        "backend with no inner one, and `folded`, for --eval, has its norms in its convolutions",
    )
    add("--device", type=torch.device, default=timing.default_device())
    add("--batch", type=int, help="in place of each model's own")
    add("--side", type=int, help="of the images, in place of each model's own")
    add("--channels-last", action="store_true")
    add("--autocast", action="store_true", help="to bfloat16")
    add("--eval", action="store_true", help="time inference instead")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, default=5, help="in which the ways take turns, at least")
    add("--seconds", type=float, default=5.0, help="to spend timing a model, at least")
    add("--warm", action="store_true", help="reuse memory for tensors of any size")
    add("--no-memory", dest="memory", action="store_false", help="do not measure the peak")
    add(
        "--no-compare",
        dest="compare",
        action="store_false",
        help="the first losses: where a norm has two values a channel, rounding decides them",
    )
    add("--bytes", action="store_true", help="count what an H100 would move, and time nothing")
    add("--json", type=Path, help="write the results here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    if arguments.bytes:
        arguments.device = timing.CPU
        return print_bytes(arguments)
    torch.set_flush_denormal(True)  # without its norms a model's values fade, and it would crawl
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.benchmark = True
    timing.pin_allocator(arguments.warm)
    machine = timing.describe(arguments.device)
    print(f"{machine}. The first step includes compiling, which may come from a cache.\n")
    results = [measure(name, arguments) for name in arguments.models]
    header = [
        "model",
        "way",
        "step ms",
        "speed-up",
        "of deleted's saving",
        "peak MB",
        "first step s",
    ]
    timing.print_table(header, [row for result in results for row in cells(result)])
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": results}, indent=1))


if __name__ == "__main__":
    main()
