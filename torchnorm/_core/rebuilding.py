"""Saved-tensor hooks that keep a recipe in place of a tensor that is cheap to make again.

A *recipe* is a function and its sources, each of which is a tensor that is kept, or another recipe.
It is followed when the backward pass first needs its result, which is let go after its last use.

Nobody may write to a recipe's result or to its sources, so the graph pass chooses what gets one:
see compiler/memory.py. It also limits the depth of recipes, and with that the recursion here.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm._core import compat, kernels, layout, saving
from torchnorm._core.call import Operands, ResidualNorm, Settings

# On the way to the end of a chain of residuals, one value in so many is held for its later users.
# Those in between are rebuilt a second time, from that one.
_STRETCH = 4


class _Value:
    """A tensor that is made once in a backward pass, however many use it."""

    def __init__(self, make: Callable[..., Tensor], sources: Sequence["_Value"] = ()) -> None:
        self._make, self._sources = make, sources
        self._users = 0
        self.depth: int = max((source.depth + 1 for source in sources), default=0)
        self._held: tuple[int, Tensor, int] | None = None  # the pass, the tensor, the uses to come

    def add_user(self) -> "_Value":
        self._users += 1
        if self._users == 1:
            for source in self._sources:
                source.add_user()
        return self

    def apart(self, floor: int) -> "_Value":
        """For one more user, who shares with the others only the values up to that depth."""
        if self.depth <= floor or not self._users:
            return self
        return _Value(self._make, [source.apart(floor) for source in self._sources])

    def take(self) -> Tensor:
        current, held, self._held = compat.current_backward_pass(), self._held, None
        if held and held[0] == current:
            _, tensor, uses = held
        else:
            tensor, uses = self._make(*(source.take() for source in self._sources)), self._users
            if uses == 1 or not compat.is_in_backward():
                return tensor
            # A pass over part of the graph does not come to every user.
            compat.after_backward(functools.partial(_let_go, weakref.ref(self)))
        if uses > 1:
            self._held = (current, tensor, uses - 1)
        return tensor

    def unpack(self) -> Tensor:
        """As `take`, for a node of autograd's. If this is the only one, and will not run again, the
        sources can go before it allocates its gradients."""
        tensor = self.take()
        only_use = self._sources and self._users == 1 and compat.is_in_backward()
        if only_use and not compat.backward_keeps_graph():
            self._make, self._sources = lambda: tensor, ()
        return tensor


def _let_go(reference: "weakref.ref[_Value]") -> None:
    if value := reference():
        value._held = None


compat.hide_from_dynamo(_Value.unpack, _let_go)


class _Place(NamedTuple):
    """Of a tensor in its storage."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Place":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class _Known(NamedTuple):
    """How to get a tensor back, as long as it is as it was."""

    value: _Value
    place: _Place
    dtype: torch.dtype
    version: int

    @classmethod
    def of(cls, tensor: Tensor, value: _Value) -> "_Known":
        return cls(value, _Place.of(tensor), tensor.dtype, compat.version(tensor))

    def holds_for(self, tensor: Tensor) -> bool:
        return (tensor.dtype, compat.version(tensor)) == (self.dtype, self.version)


class Recorder:
    """The hook that packs, for one run of one graph. What it keeps goes on to the user's hooks."""

    def __init__(self) -> None:
        self.outer_hooks = compat.users_hooks()
        self.wants_norms = False
        # What is rebuilt from a rounded source is not what the user's hooks would have returned.
        self._hooks_may_round, self._is_exact = saving.has_lossy_hooks(), True
        # By storage, so that a view is found too.
        self._recipes: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
        # The sources that the user's hooks have, and need not be given again.
        self._handed_on: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()

    def __call__(self, tensor: Tensor) -> _Value:
        return (self._find(tensor) or self._keep(tensor)).add_user()

    def forget(self) -> None:
        """Autograd holds on to its hooks."""
        self._recipes.clear()
        self._handed_on.clear()

    def record(
        self,
        result: Tensor,
        make: Callable[..., Tensor],
        *sources: Tensor,
        distant: bool = False,
        chained: bool = False,
    ) -> None:
        """`make(*sources)` gives `result`, unless that is only a view of one of them.

        `distant`: the sources' other users may be far away, too far to hold them for.
        `chained`: it is a link in a chain of residuals.
        """
        if not (self._is_exact and all(map(_is_ordinary, (result, *sources)))):
            return
        storage = result.untyped_storage()
        if any(source.untyped_storage() is storage for source in sources):
            return
        values = [self.source(source) for source in sources]
        depth = 1 + max(value.depth for value in values)
        if distant:
            values = [value.apart(0) if value.depth == 1 else value for value in values]
        elif chained and depth % _STRETCH == 0:
            values = [value.apart(depth - _STRETCH) for value in values]
        if self._is_exact:
            recipe = _Value(functools.partial(_follow, make, result.stride()), values)
            self._recipes[storage] = _Known.of(result, recipe)

    def _find(self, tensor: Tensor) -> _Value | None:
        if not _is_ordinary(tensor):
            return None
        storage = tensor.untyped_storage()
        known = self._recipes.get(storage) or self._handed_on.get(storage)
        if known is None or not known.holds_for(tensor):
            return None
        if (place := _Place.of(tensor)) == known.place:
            return known.value
        if storage in self._recipes:
            return _Value(lambda whole: whole.as_strided(*place), [known.value])
        return None

    def source(self, tensor: Tensor) -> _Value:
        """For a tensor that a recipe needs. Whoever saves it from now on shares this."""
        if value := self._find(tensor):
            return value
        value = self._keep(tensor)
        if self.outer_hooks:
            self._handed_on[tensor.untyped_storage()] = _Known.of(tensor, value)
        return value

    def _keep(self, tensor: Tensor) -> _Value:
        if self.outer_hooks is None:
            # A node that held its own output would never be freed.
            kept = tensor if tensor.grad_fn is None else tensor.detach()
            return _Value(functools.partial(_unchanged, kept, compat.version(tensor)))
        pack, unpack = self.outer_hooks
        packed = pack(tensor)
        if self._hooks_may_round and not _contains(packed, tensor):
            self._is_exact = False
        return _Value(functools.partial(unpack, packed))


def _contains(packed: Any, tensor: Tensor) -> bool:
    """As the result of a hook that only looks does."""
    return _is_ordinary(tensor) and any(
        _is_ordinary(leaf) and leaf.untyped_storage() is tensor.untyped_storage()
        for leaf in compat.leaves(packed)
    )


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in layout.PLAIN and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it leaves out under any hooks."""
    if compat.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{tensor.type()} {list(tensor.shape)}] is at version "
            f"{compat.version(tensor)}; expected version {version} instead."
        )
    return tensor


def _follow(make: Callable[..., Tensor], strides: Sequence[int], *sources: Tensor) -> Tensor:
    """The user's hooks may have returned the sources in another layout."""
    with torch.no_grad():
        result = make(*sources)
        if result.stride() == strides:
            return result
        return result.new_empty_strided(result.shape, strides).copy_(result)


def run(graph: Callable[..., Any], *inputs: Any) -> Any:
    """Runs a graph whose chosen steps call `norm` and `step`."""
    if not torch.is_grad_enabled() or compat.is_watched():
        return graph(*inputs)
    recorder = Recorder()
    try:
        with torch.autograd.graph.saved_tensors_hooks(recorder, _Value.unpack):
            return graph(*inputs)
    finally:
        recorder.forget()


def _recorder() -> Recorder | None:
    hook = compat.pack_hook()
    return hook if type(hook) is Recorder else None


def norm(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls a function that normalises. If the kernels serve it, its output gets a recipe."""
    if (recorder := _recorder()) is None:
        return function(**keywords)
    recorder.wants_norms = True
    try:
        return function(**keywords)
    finally:
        recorder.wants_norms = False


def offer_norm(
    output: Tensor | None,
    operands: Operands,
    settings: Settings,
    statistics: Tensor,
    side: ResidualNorm | None,
) -> None:
    """The kernels have made `output`, unless the next norm is to apply this one as its `side`."""
    if (recorder := _recorder()) is None or not recorder.wants_norms:
        return
    if output is None or output.numel() == 0:
        recorder.source(operands.input)
        return
    # Copies: by the time of the rebuild a parameter may have been changed, or sharded away.
    weight, bias, slopes = map(_copy, (operands.weight, operands.bias, operands.slopes))
    side = side and side._replace(weight=_copy(side.weight), bias=_copy(side.bias))
    order = layout.memory_format(operands.input)

    def apply(input: Tensor, residual: Tensor | None = None) -> Tensor:
        again = layout.dense(Operands(input, weight, bias, residual, slopes), order)
        return kernels.forward(again, settings, rebuilt_from=statistics, residual_norm=side)[0]

    large = [tensor for tensor in (operands.input, operands.residual) if tensor is not None]
    recorder.record(output, apply, *large, chained=operands.residual is not None)


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def step(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    """Calls one of torch's functions, and gives its result a recipe."""
    result = function(*args, **kwargs)
    if (recorder := _recorder()) is None:
        return result
    leaves, structure = compat.flatten((args, kwargs))
    sources = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    device = result.device.type
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def again(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        args, kwargs = structure.unflatten([next(given) if x is Tensor else x for x in others])
        with torch.autocast(*autocast):
            return function(*args, **kwargs)

    with torch.no_grad():  # as autograd calls the user's hooks
        # A U-Net's concatenation joins its two ends.
        recorder.record(result, again, *sources, distant=function in (torch.cat, torch.concat))
    return result
