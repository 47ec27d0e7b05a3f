"""`python -m torchnorm`: what was built, what will run here, and a quick self-check."""

import sys

import torch
import torch.nn.functional as F

import torchnorm
from torchnorm import _C
from torchnorm._core import backends


def cuda_status() -> str:
    if not _C.cuda_architectures:
        return "not built, as there was no nvcc"
    built = f"built for {_C.cuda_architectures}"
    if not backends.has_cuda:
        return f"{built}; not loaded, as this torch has no CUDA"
    return built if torch.cuda.is_available() else f"{built}; no GPU in sight"


def worst_error(device: torch.device) -> float:
    """Of a fused step in both layouts, against torch in float64, relative to 1 + |value|."""
    errors = []
    generator = torch.Generator().manual_seed(0)
    for order in (torch.contiguous_format, torch.channels_last):
        x, skip, grad = torch.randn(3, 8, 19, 13, 11, generator=generator).unbind()
        exact = (x + 100).double().requires_grad_()
        expected = F.silu(F.batch_norm(exact, None, None, training=True) + skip)
        given = (x + 100).to(device, memory_format=order).requires_grad_()
        actual = torchnorm.BatchNorm(19, device=device)(
            given, activation="silu", residual=skip.to(device)
        )
        expected.backward(grad.double())
        actual.backward(grad.to(device))
        for ours, theirs in ((actual, expected), (given.grad, exact.grad)):
            assert ours is not None and theirs is not None
            errors.append(((ours.cpu() - theirs).abs() / (1 + theirs.abs())).detach().max())
    return float(torch.stack(errors).max())


def main() -> int:
    print(f"torchnorm {torchnorm.__version__}, compiler {_C.compiler}, torch {torch.__version__}")
    print(f"CPU kernels:  {backends.instruction_sets[0]} on {torch.get_num_threads()} threads")
    print(f"CUDA kernels: {cuda_status()}")
    devices = {torch.device("cpu"): "cpu"}
    for index in range(torch.cuda.device_count()):
        devices[torch.device("cuda", index)] = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "cuda":
        devices[accelerator] = str(accelerator)
    failed = False
    for device, name in devices.items():
        if cause := backends.obstacle(device):
            print(f"No self-check on {name}. {backends.explain(device, cause)}")
            continue
        error = worst_error(device)
        passed = error <= 1e-5
        failed |= not passed
        print(
            f"Self-check on {name}: {'passed' if passed else 'FAILED'}, largest error {error:.1e}"
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
