"""Trains a model beside its stock twin, in float64, where rounding cannot flip a ReLU."""

import copy

import torch
from torch import nn

from torchnorm.compiler import backend


def randomised(model):
    """In float64, with no norm that is the identity or is zero."""
    for layer in model.modules():
        frozen = "FrozenBatchNorm" in type(layer).__name__
        if frozen:
            nn.init.uniform_(layer.running_var, 0.5, 1.5)
            nn.init.uniform_(layer.running_mean, -0.5, 0.5)
        kinds = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
        if frozen or (isinstance(layer, kinds) and layer.affine):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.bias, -0.5, 0.5)
    return model.double()


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, 6),
        nn.BatchNorm1d(6),
    )


def compiled(model, inner=None, **keywords):
    return torch.compile(model, backend=backend, options={"inner": inner}, **keywords)


def history(model, prepare, batches):
    """Every output, gradient and buffer of some steps, and then an output in eval mode."""
    torch.manual_seed(1)
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)  # made before
    call, seen = prepare(model), []
    for x in batches:
        optimizer.zero_grad()
        y = call(x)
        (y * torch.randn(y.shape, dtype=y.dtype)).mean().backward()
        optimizer.step()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        seen.append((y.detach(), gradients, copy.deepcopy(model.state_dict())))
    model.eval()
    with torch.no_grad():
        return seen, call(batches[0]), model.state_dict()


def assert_trains_alike(model, prepare, shape=(4, 3, 9, 9)):
    batches = [torch.randn(shape, dtype=torch.float64) for _ in range(3)]
    torch.testing.assert_close(
        history(model, prepare, batches), history(model, lambda stock: stock, batches)
    )


def kernel_calls(run):
    """How many times `run` calls the forward kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return sum(event.name == "torchnorm::forward" for event in profile.events())
