"""Each facility of torch's that a layer may meet, as a function that runs a model under it.

One takes a model of (x, r), those two inputs and a gradient for the output, and returns all that it
saw. tests/test_facilities.py compares that between our layers and torch's.
"""

import copy
import functools
import io
import pickle

import torch
from torch import func, nn
from torch.autograd import forward_ad, graph
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode


def leaves(model, *inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    return inputs, [*inputs, *(p for p in model.parameters() if p.requires_grad)]


def step(model, x, r, dy, call=None):
    inputs, wanted = leaves(model, x, r)
    y = (model if call is None else call)(*inputs)
    y.backward(dy)
    return y, [t.grad for t in wanted]


def inside(context):
    """Both passes run in it."""

    def facility(model, x, r, dy):
        with context():
            return step(model, x, r, dy)

    return facility


def wrapped(wrap):
    return lambda model, x, r, dy: step(model, x, r, dy, wrap(model))


def copied(make_copy):
    return lambda model, x, r, dy: step(make_copy(model), x, r, dy)


# Saved-tensor hooks


def hooks(pack, unpack=lambda packed: packed):
    return inside(lambda: graph.saved_tensors_hooks(pack, unpack))


def reversed_axes(t):
    order = list(range(t.dim()))[::-1]
    return t.permute(order).contiguous().permute(order)


def quantised(t):
    """To eight bits, whatever it holds."""
    low, high = t.double().aminmax() if t.numel() else (0, 0)
    unit = max(high - low, 1e-30) / 255
    return (((t.double() - low) / unit).round() * unit + low).to(t.dtype)


def hooked_afterwards(model, x, r, dy):
    def call(x, r):
        y = model(x, r)
        for saved in getattr(y.grad_fn, "_raw_saved_tensors", ()):
            if saved.data is not None:
                saved.register_hooks(lambda t: t.detach().contiguous(), lambda t: t)
        return y

    return step(model, x, r, dy, call)


# Checkpoints


def checkpointed(*kinds, **options):
    """One inside the other, each reentrant or not. Torch's layer updates in every pass."""

    def wrap(model):
        def call(x, r):
            return model(x, r).tanh()

        for reentrant in kinds:
            call = functools.partial(checkpoint, call, use_reentrant=reentrant, **options)
        return call

    return wrap


def selective(saves):
    def policy(_, operator, *args, **kwargs):
        keep = saves(str(operator))
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpointed(False, context_fn=lambda: create_selective_checkpoint_contexts(policy))


# Autograd


def twice_through_one_graph(model, x, r, dy):
    inputs, wanted = leaves(model, x, r)
    y = model(*inputs)
    return [
        torch.autograd.grad(y, wanted, grad, retain_graph=True, allow_unused=True)
        for grad in (dy, torch.ones(()).to(dy).expand_as(dy), torch._neg_view(dy))
    ]


def of_order(order, loss):
    def facility(model, x, r, dy):
        inputs, wanted = leaves(model, x, r)
        value = loss(model(*inputs), dy)
        for _ in range(order - 1):
            slopes = torch.autograd.grad(value, wanted, create_graph=True, allow_unused=True)
            value = sum(slope.sin().sum() for slope in slopes if slope is not None)
        if not value.requires_grad:
            value = value + 0 * inputs[0].sum()
        return torch.autograd.grad(value, wanted, materialize_grads=True)

    return facility


def batched_gradients(model, x, r, dy):
    inputs, _ = leaves(model, x, r)
    grads = torch.stack([dy, dy.square()])
    return torch.autograd.grad(model(*inputs), inputs[0], grads, is_grads_batched=True)


def vmap_over_backward(model, x, r, dy):
    inputs, _ = leaves(model, x, r)
    y = model(*inputs)
    backward = functools.partial(torch.autograd.grad, y, inputs[0], retain_graph=True)
    return func.vmap(backward)(torch.stack([dy, dy.square()]))


def forward_mode(model, x, r, dy):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, dy), r)))


def bias_changed_before_backward(model, x, r, dy):
    """torch's layers do not read it going backward. With an activation ours do, and raise."""

    def call(x, r):
        y = model(x, r)
        if model.activation is None and model.norm.bias is not None:
            with torch.no_grad():
                model.norm.bias.add_(1)
        return y

    return step(model, x, r, dy, call)


def without_gradients(mode):
    return mode()(lambda model, x, r, dy: model(x, r))


# torch.func


def functional(model):
    def call(parameters, buffers, x, r):
        return func.functional_call(model, (parameters, buffers), (x, r))

    return call, dict(model.named_parameters()), dict(model.named_buffers())


def func_grad(model, x, r, dy):
    call, *state = functional(model)
    return func.grad(lambda *given: (call(*given) * dy).sum(), (0, 2))(*state, x, r)


def per_sample_gradients(model, x, r, dy):
    call, parameters, buffers = functional(model.eval())
    one = func.grad(lambda p, x, r: call(p, buffers, x[None], r[None]).sin().sum(), (0, 1))
    return func.vmap(one, (None, 0, 0))(parameters, x.contiguous(), r.contiguous())


def escaped_from_a_transform(model, x, r, dy):
    kept = []
    func.grad(lambda t: kept.append(t.sin()) or kept[0].sum())(x)
    return step(model, x, r, dy, lambda _, r: model(kept[0], r) + 0 * r)


# Other kinds of tensor


class Tagged(torch.Tensor):
    pass


def subclass(model, x, r, dy):
    y, gradients = step(
        model, x, r, dy.as_subclass(Tagged), lambda x, r: model(x.as_subclass(Tagged), r)
    )
    assert type(y) is Tagged
    return [None if t is None else t.as_subclass(torch.Tensor) for t in (y, *gradients)]


def through_a_file(model):
    file = io.BytesIO()
    pickle.dump(model, file)
    return pickle.loads(file.getvalue())


def replicated(model):
    """As nn.DataParallel leaves a layer: its parameters are attributes that are not leaves."""
    for name, parameter in list(model.norm.named_parameters()):
        del model.norm._parameters[name]
        setattr(model.norm, name, parameter * 1)
        model.register_parameter(name, parameter)
    return model


def exported(model, x, r, dy):
    return step(torch.export.export(model, (x, r)).module(), x, r, dy)[0]


def compiled(**options):
    return lambda model: torch.compile(model, fullgraph=True, backend="aot_eager", **options)


def compiled_autograd(model, x, r, dy):
    inputs, wanted = leaves(model, x, r)
    y = model(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        y.backward(dy)
    return [t.grad for t in wanted]


def with_hooks_on_the_module(model, x, r, dy):
    seen = []
    model.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs))
    model.norm.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, *inputs[1:]))
    return step(model, x, r, dy), seen


def product(y, dy):
    return (y * dy).sin().sum()


# These give torch's results, running statistics included.
EXACT = {
    "plain": step,
    "offloading": inside(lambda: graph.save_on_cpu(pin_memory=torch.cuda.is_available())),
    "hooks that make it contiguous": hooks(lambda t: t.contiguous()),
    "hooks that reverse the axes": hooks(reversed_axes),
    "hooks added afterwards": hooked_afterwards,
    "mutation allowed": inside(graph.allow_mutation_on_saved_tensors),
    "dispatch mode": inside(lambda: FlopCounterMode(display=False)),
    "function mode": inside(lambda: torch.device("cpu")),
    "anomaly detection": inside(lambda: torch.autograd.set_detect_anomaly(True)),
    "odd gradients, one graph": twice_through_one_graph,
    "second derivative": of_order(2, product),
    "second derivative of an absolute value": of_order(2, nn.functional.l1_loss),
    "batched gradients": batched_gradients,
    "vmap over backward": vmap_over_backward,
    "forward mode": forward_mode,
    "bias changed": bias_changed_before_backward,
    "no_grad": without_gradients(torch.no_grad),
    "inference_mode": without_gradients(torch.inference_mode),
    "func.grad": func_grad,
    "per-sample gradients": per_sample_gradients,
    "escaped tensor": escaped_from_a_transform,
    "subclass": subclass,
    "module hooks": with_hooks_on_the_module,
    "deepcopy": copied(copy.deepcopy),
    "pickle": copied(through_a_file),
    "replica": wrapped(replicated),
}
# These give torch's results too, but update the running statistics only once.
CHECKPOINTS = {
    "checkpoint": checkpointed(False),
    "reentrant": checkpointed(True),
    "nested": checkpointed(False, False),
    "nested reentrant": checkpointed(True, True),
    "reentrant around the other": checkpointed(False, True),
    "policy saves the norm": selective(lambda name: "norm" in name),
    "policy saves allocations": selective(lambda name: "empty" in name and "like" in name),
    "policy saves nothing": selective(lambda name: False),
}
# These lose information, and the gradients must be as good as torch's.
LOSSY = {
    "float16": hooks(
        lambda t: (t.half() if t.is_floating_point() else t, t.dtype), lambda p: p[0].to(p[1])
    ),
    "everything as bfloat16": hooks(lambda t: (t.bfloat16(), t.dtype), lambda p: p[0].to(p[1])),
    "eight bits": hooks(quantised),
}
# These take a good part of a second each.
COMPILERS = {
    "compile": wrapped(compiled()),
    "dynamic checkpoints": wrapped(
        lambda model: compiled(dynamic=True)(checkpointed(False)(model))
    ),
    "compiled autograd": compiled_autograd,
    "export": exported,
}
