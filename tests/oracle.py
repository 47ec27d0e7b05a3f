"""The textbook formulas in float64, and the comparison that most tests make with them."""

from functools import partial

import torch
from torch import nn
from torch.linalg import vector_norm

import torchnorm

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ACTIVATIONS = {
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "relu6": nn.ReLU6(),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "hardswish": nn.Hardswish(),
    "sigmoid": nn.Sigmoid(),
    "mish": nn.Mish(),
    "elu": nn.ELU(1.5),
}
KINKS = (-3, 0, 3, 6)


def channels_last(x):
    return x.contiguous(memory_format={4: torch.channels_last, 5: torch.channels_last_3d}[x.dim()])


def moments(x, mask=None, groups=0):
    """The count, mean and biased variance, shaped to broadcast. Channels are on axis 1."""
    counts = torch.ones_like(x) if mask is None else mask.unsqueeze(1).expand_as(x).double()

    def total(t):
        if not groups:
            return t.sum([0, *range(2, t.dim())], keepdim=True)
        sums = t.reshape(len(t), groups, -1).sum(2).repeat_interleave(t.shape[1] // groups, 1)
        return sums.reshape(*sums.shape, *[1] * (t.dim() - 2))

    count = total(counts)
    mean = total(x * counts) / count.clamp(min=1)
    return count, mean, total((x - mean) ** 2 * counts) / count.clamp(min=1)


def assert_output(actual, expected):
    """1e-5 (1 + |expected|), and one rounding more for a half type."""
    bound = (1e-11 if actual.dtype == torch.float64 else 1e-5) * (1 + expected.abs())
    assert_within(actual, expected, bound, "output")


def assert_gradient(actual, expected, name, scale=None, channel_dim=1):
    """Each channel within 1e-4 of its own largest value; in a vector each entry is a channel.

    Where the terms of a gradient cancel, as they do for two values per channel, the rounding of the
    terms themselves remains: `scale` is their size. A vector's entries are sums, whose terms are
    taken to be as large as its largest entry unless `scale` says better."""
    largest = expected.detach().abs()
    if expected.dim() > 1 and expected.numel():
        others = [axis for axis in range(expected.dim()) if axis != channel_dim % expected.dim()]
        largest = largest.amax(others, keepdim=True)
    if scale is None:
        scale = largest.max() if expected.dim() <= 1 and expected.numel() else 0.0
    if actual.dtype == torch.float64:
        bound = 1e-10 * largest + 1e-14 * scale
    else:
        bound = 1e-4 * largest + 1e-6 * scale
    assert_within(actual, expected, bound, name)


def assert_within(actual, expected, bound, name):
    if actual.dtype in (torch.float16, torch.bfloat16):
        info = torch.finfo(actual.dtype)
        bound = bound + (expected.abs() + bound).clamp(min=info.tiny) * info.eps / 2
    assert actual.shape == expected.shape, name
    excess = (actual.detach().cpu().double() - expected).abs() - bound
    assert (excess <= 0).all(), (
        f"{name}: {int((~(excess <= 0)).sum())} values are off, by up to {excess.max()}"
    )


def check(
    x,
    *,
    training=True,
    groups=0,
    activation=None,
    residual=None,
    mask=None,
    channel_dim=1,
    grad=None,
    weight=True,
    bias=True,
    parameter_dtype=None,
    eps=1e-5,
    slopes=None,
    modulated=False,
    frozen=(),
    passes=None,
):
    """Runs the layer forward and backward on `x`, and holds all its results to float64.

    Args:
        activation: a key of ACTIVATIONS, or "prelu", which has `slopes` slopes or one a channel.
        modulated: whether each sample has a scale and a shift.
        frozen: the names of the tensors that need no gradient.
        passes: stands in for the layer. From the tensors by name, the running statistics and the
            output's gradient, it gives the output and the gradients.
    """
    channels = x.shape[channel_dim]
    like = {"dtype": parameter_dtype or x.dtype, "device": x.device}
    weight = (torch.randn(channels) + 1).to(**like) if weight else None
    bias = torch.randn(channels).to(**like) if bias else None
    mean, var = torch.randn(channels).to(**like), (torch.rand(channels) + 0.5).to(**like)
    ours = {"input": x, "weight": weight, "bias": bias, "residual": residual}
    if activation == "prelu":
        ours["slopes"] = (torch.rand(slopes or channels) * 2 - 1).to(**like)
    if modulated:
        ours["scale"], ours["shift"] = torch.randn(2, len(x), channels).to(**like)
    ours = {name: t.detach() for name, t in ours.items() if t is not None}
    exact = {name: t.cpu().double().clone().requires_grad_() for name, t in ours.items()}
    learnt = [name for name in ours if name not in frozen]
    for name in learnt:
        ours[name].requires_grad_()

    # The reference, with channels on axis 1.
    def vector(t):
        return t.cpu().double().reshape(-1, *[1] * (x.dim() - 2))

    def matrix(t):
        return t.cpu().double().reshape(*t.shape, *[1] * (x.dim() - 2))

    cpu_mask = None if mask is None else mask.cpu()

    def hidden(t):
        return t if mask is None else torch.where(cpu_mask.unsqueeze(1), t, 0)

    values = hidden(exact["input"].movedim(channel_dim, 1))
    count, batch_mean, batch_var = moments(values, cpu_mask, groups)
    centre, spread = (batch_mean, batch_var) if training else (vector(mean), vector(var))
    z = standardised = (values - centre) / (spread + eps).sqrt()
    z = z if weight is None else z * vector(exact["weight"])
    z = z if bias is None else z + vector(exact["bias"])
    unmodulated = z.detach()
    z = z * matrix(exact["scale"]) + matrix(exact["shift"]) if modulated else z
    z = z if residual is None else z + hidden(exact["residual"].movedim(channel_dim, 1))
    curve = exact_curve = ACTIVATIONS.get(activation)
    if activation == "prelu":
        curve, exact_curve = nn.PReLU(), partial(torch.prelu, weight=exact["slopes"])
        curve.weight = ours["slopes"] = nn.Parameter(ours["slopes"], "slopes" in learnt)
    expected = hidden(exact_curve(z) if activation else z).movedim(1, channel_dim)
    expected_mean, expected_var = vector(mean).flatten().clone(), vector(var).flatten().clone()
    if training and not groups and count.flatten()[0] >= 2:
        expected_mean = 0.25 * expected_mean + 0.75 * batch_mean.detach().flatten()
        expected_var = (
            0.25 * expected_var + 0.75 * (batch_var.detach() * count / (count - 1)).flatten()
        )

    if grad is None:
        grad = torch.empty_like(x).copy_(torch.randn(x.shape))
    if activation:  # rounding may put a value on either side of a kink
        near = sum((z.detach() - kink).abs() < 1e-4 for kink in KINKS).movedim(1, channel_dim)
        grad = grad.clone().masked_fill_(near.bool().to(x.device), 0)
    if mask is not None:
        grad = grad.clone().masked_fill_(~mask.unsqueeze(channel_dim), float("nan"))
    wanted = torch.autograd.grad(expected, [exact[name] for name in learnt], grad.cpu().double())

    keywords = {
        "activation": curve,
        "residual": ours.get("residual"),
        "mask": mask,
        "channel_dim": channel_dim,
    }
    affine = (ours.get("weight"), ours.get("bias"))
    if modulated:
        keywords |= {"scale": ours["scale"], "shift": ours["shift"]}
    if passes:
        y, gradients = passes(ours, mean, var, grad)
    elif groups:
        y = torchnorm.functional.group_norm(ours["input"], groups, *affine, eps, **keywords)
    else:
        y = torchnorm.functional.batch_norm(
            ours["input"], mean, var, *affine, training, 0.75, eps, **keywords
        )
    if not passes:
        gradients = torch.autograd.grad(y, [ours[name] for name in learnt], grad)
    assert y.dtype == x.dtype
    assert_output(y, expected.detach())
    mean_terms = 1 + expected_var.sqrt()  # the old mean is about 1
    assert_gradient(mean, expected_mean, "running_mean", mean_terms)
    assert_gradient(var, expected_var, "running_var", 0.0)

    # The size of each gradient's terms. A sum's is the root of its terms' squares.
    positions = [0, *range(2, x.dim())]
    outer = hidden(grad.cpu().double().movedim(channel_dim, 1)).abs()
    inner = outer * matrix(ours["scale"].detach()).abs() if modulated else outer
    unit = (spread.detach() + eps).rsqrt() * (count > 1 if training else 1)
    unit = unit if weight is None else unit * vector(weight).abs()
    through_input = (inner * unit).amax(positions, keepdim=True)
    if groups:  # the channels of a group share their terms
        shared = through_input.reshape(groups, -1).amax(1).repeat_interleave(channels // groups)
        through_input = shared.reshape(through_input.shape)

    def summed(terms, factor):
        return vector_norm(terms * factor.detach().abs().clamp(min=1), dim=positions)

    scales = {
        "input": through_input.movedim(1, channel_dim),
        "residual": outer.amax(positions, keepdim=True).movedim(1, channel_dim),
        "weight": summed(inner, standardised),
        "bias": vector_norm(inner, dim=positions),
        "slopes": vector_norm(summed(outer, z)) if slopes == 1 else summed(outer, z),
        "scale": summed(outer, unmodulated),
        "shift": vector_norm(outer, dim=positions),
    }
    for name, actual, right in zip(learnt, gradients, wanted, strict=True):
        assert actual.dtype == ours[name].dtype
        axis = channel_dim if name in ("input", "residual") else 1
        assert_gradient(actual, right, f"gradient of {name}", scales[name], axis)
    return y.detach()


def random(shape, device, dtype=torch.float32, last=False):
    """Channels that differ in mean and spread, so that mixing two up shows."""
    per_channel = (1, shape[1], *[1] * (len(shape) - 2))
    x = torch.randn(shape) * (torch.rand(per_channel) + 0.5) + torch.randn(per_channel) * 2
    return channels_last(x.to(device, dtype)) if last else x.to(device, dtype)


def padded(x, share=0.7, channel_dim=1):
    """A random mask, and `x` with NaN outside it."""
    mask = torch.rand(x.select(channel_dim, 0).shape).to(x.device) < share
    return x.clone().masked_fill_(~mask.unsqueeze(channel_dim), float("nan")), mask
