"""The textbook formulas in float64, and the comparison that most tests make with them."""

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
):
    """Runs the layer forward and backward on `x`, and holds all its results to float64."""
    channels = x.shape[channel_dim]
    like = {"dtype": parameter_dtype or x.dtype, "device": x.device}
    weight = (torch.randn(channels) + 1).to(**like) if weight else None
    bias = torch.randn(channels).to(**like) if bias else None
    mean, var = torch.randn(channels).to(**like), (torch.rand(channels) + 0.5).to(**like)
    ours = {"input": x, "weight": weight, "bias": bias, "residual": residual}
    ours = {name: t.detach().requires_grad_() for name, t in ours.items() if t is not None}
    exact = {name: t.detach().cpu().double().requires_grad_() for name, t in ours.items()}

    # The reference, with channels on axis 1.
    def vector(t):
        return t.cpu().double().reshape(-1, *[1] * (x.dim() - 2))

    cpu_mask = None if mask is None else mask.cpu()

    def hidden(t):
        return t if mask is None else torch.where(cpu_mask.unsqueeze(1), t, 0)

    values = hidden(exact["input"].movedim(channel_dim, 1))
    count, batch_mean, batch_var = moments(values, cpu_mask, groups)
    centre, spread = (batch_mean, batch_var) if training else (vector(mean), vector(var))
    z = standardised = (values - centre) / (spread + eps).sqrt()
    z = z if weight is None else z * vector(exact["weight"])
    z = z if bias is None else z + vector(exact["bias"])
    z = z if residual is None else z + hidden(exact["residual"].movedim(channel_dim, 1))
    expected = hidden(ACTIVATIONS[activation](z) if activation else z).movedim(1, channel_dim)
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
    expected_gradients = torch.autograd.grad(expected, list(exact.values()), grad.cpu().double())

    keywords = {
        "activation": ACTIVATIONS.get(activation),
        "residual": ours.get("residual"),
        "mask": mask,
        "channel_dim": channel_dim,
    }
    affine = (ours.get("weight"), ours.get("bias"))
    if groups:
        y = torchnorm.functional.group_norm(ours["input"], groups, *affine, eps, **keywords)
    else:
        y = torchnorm.functional.batch_norm(
            ours["input"], mean, var, *affine, training, 0.75, eps, **keywords
        )
    assert y.dtype == x.dtype
    assert_output(y, expected.detach())
    mean_terms = 1 + expected_var.sqrt()  # the old mean is about 1
    assert_gradient(mean, expected_mean, "running_mean", mean_terms)
    assert_gradient(var, expected_var, "running_var", 0.0)

    # The size of each gradient's terms, by channel. A sum's is the root of its terms' squares.
    positions = [0, *range(2, x.dim())]
    outer = hidden(grad.cpu().double().movedim(channel_dim, 1)).abs()
    unit = (spread.detach() + eps).rsqrt() * (count > 1 if training else 1)
    unit = unit if weight is None else unit * vector(weight).abs()
    through_input = (outer * unit).amax(positions, keepdim=True)
    if groups:  # the channels of a group share their terms
        shared = through_input.reshape(groups, -1).amax(1).repeat_interleave(channels // groups)
        through_input = shared.reshape(through_input.shape)
    scales = {
        "input": through_input.movedim(1, channel_dim),
        "residual": outer.amax(positions, keepdim=True).movedim(1, channel_dim),
        "weight": vector_norm(outer * standardised.detach().abs().clamp(min=1), dim=positions),
        "bias": vector_norm(outer, dim=positions),
    }
    gradients = torch.autograd.grad(y, list(ours.values()), grad)
    for (name, tensor), actual, wanted in zip(
        ours.items(), gradients, expected_gradients, strict=True
    ):
        assert actual.dtype == tensor.dtype
        assert_gradient(actual, wanted, f"gradient of {name}", scales[name], channel_dim)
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
