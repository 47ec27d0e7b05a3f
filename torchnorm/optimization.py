"""optimize(model): runs an ordinary model through the graph pass.

A *region* is the call of one module, or of one of its methods. It runs either as one whole graph,
or as it always did. In that case the modules that it calls are regions of their own, down to a
norm by itself. So no graph is ever broken, and hooks, checkpoints and whatever else Dynamo cannot
take run as plain Python.

Regions sit in the modules' instance dictionaries, and every copy of a module is made without them.
"""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchnorm._core import compat

Model = TypeVar("Model", bound=nn.Module)

# What pickle, copy, DataParallel and TorchScript call on a module to make another of it.
_FOR_TORCHSCRIPT = "__prepare_scriptable__"
_COPIERS = ("__reduce_ex__", compat.REPLICATE, _FOR_TORCHSCRIPT)
# A module whose norms all lie in one child is not traced if there are this many. At most the last
# one loses a fusion, and the rest of a detector or a transformer costs no time to trace.
_MANY_NORMS = 16
_clock = itertools.count(1)


def optimize(model: Model, *, save_memory: bool = False) -> Model:
    """Fuses the model's norms with the steps around them, in place, and returns the model.

    Its classes, parameters and state dict stay as they are, and a copy or a pickle of it is not
    optimised. The first call in each mode traces the model, which takes seconds. `report(model)`
    then says what was fused, and `revert(model)` undoes this.

    With `save_memory`, the backward pass rebuilds the norms' outputs instead of keeping them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(save_memory, bool):
        raise TypeError(f"save_memory must be True or False, got {save_memory!r}")
    if compat.is_compiled(model):
        warnings.warn("optimize leaves a model that is already compiled as it is", stacklevel=2)
        return model
    compat.skip_frames_of(_Call.__call__, _Method.__call__, compat.call_with_hooks)
    undo(model)
    _install(model, save_memory, is_root=True)
    return model


def undo(model: nn.Module) -> None:
    """Leaves nothing of `optimize` in the model."""
    for module in model.modules():
        for key in vars(module).keys() - _own_attributes(module).keys():
            del vars(module)[key]


def fusion_notes(model: nn.Module) -> dict[nn.Module, str]:
    """For each norm that `optimize` serves, what was fused into it when it last ran, or why not."""
    notes: dict[nn.Module, str] = {}
    alone: dict[nn.Module, str] = {}  # why a norm could not see what follows it
    for region in sorted(_regions(model), key=lambda region: region.called_at):
        module = region.module
        if not region.called_at:
            notes |= dict.fromkeys(filter(_is_norm, module.modules()), "has not run yet")
        elif region.obstacle is None:
            for name, layer in module.named_modules():
                if name in region.traces.notes and _is_norm(layer):
                    cause = alone.pop(layer, None)
                    notes[layer] = cause if cause and layer is module else region.traces.notes[name]
        elif _is_norm(module):
            notes[module] = f"left as it was: {region.obstacle}"
        else:
            cause = f"by itself, as {type(module).__name__}.{region.name} is not traced: "
            alone |= dict.fromkeys(_called_children(module), cause + region.obstacle)
    return notes


def _is_norm(module: nn.Module) -> bool:
    """Frozen norms have no class in common, so they go by name."""
    kinds = (compat.BatchNormBase, compat.InstanceNormBase, nn.GroupNorm)
    return isinstance(module, kinds) or "BatchNorm" in type(module).__name__


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _called_children(module: nn.Module) -> Iterator[nn.Module]:
    """Seen through containers such as nn.ModuleList."""
    for child in module.children():
        yield from [child] if _has_forward(child) else _called_children(child)


def _install(module: nn.Module, save_memory: bool, is_root: bool = False) -> int:
    """Gives regions to each module that holds norms and has none. Returns the number of norms."""
    attributes = vars(module)
    call = attributes.get(compat.COMPILED_CALL)
    if compat.is_compiled(module):
        return 0
    children = module.named_children()
    holders = {name: n for name, child in children if (n := _install(child, save_memory))}
    norms = _is_norm(module) + sum(holders.values())
    passes_on = any(
        n == norms >= _MANY_NORMS and _has_forward(module.get_submodule(name))
        for name, n in holders.items()
    )
    if call is None and (norms or is_root) and not passes_on:
        attributes[compat.COMPILED_CALL] = _Call(module, "forward", save_memory)
        for name in _entry_points(module, holders):
            attributes[name] = _Method(module, name, save_memory)
    if call is None and (norms or is_root):
        attributes.update({name: _Copier(module, name) for name in _COPIERS})
    return norms


def _entry_points(module: nn.Module, children: dict[str, int]) -> set[str]:
    """The public methods that name one of these children."""
    names = {name for kind in type(module).__mro__ for name in vars(kind) if name[0] != "_"}
    methods = {
        name: inspect.getattr_static(module, name)
        for name in names - vars(nn.Module).keys() - vars(module).keys()
    }
    return {
        name
        for name, method in methods.items()
        if inspect.isfunction(method)
        and children.keys() & inspect.unwrap(method).__code__.co_names
        and not inspect.isgeneratorfunction(method)
    }


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if not isinstance(value, _Attribute)}


def _regions(model: nn.Module) -> Iterator["_Region"]:
    for module in model.modules():
        for region in vars(module).values():
            if isinstance(region, _Region):
                yield region
                for piece in getattr(region, "pieces", {}).values():
                    yield vars(piece)[compat.COMPILED_CALL]


class _Attribute:
    """Stands in for the method `name` on one module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class whose __deepcopy__ takes the whole dictionary, as a parametrised one does."""
        return type(self), (self.module, self.name)


class _Copier(_Attribute):
    def __call__(self, *args: Any) -> Any:
        bare = object.__new__(type(self.module))
        vars(bare).update(_own_attributes(self.module))
        if self.name == _FOR_TORCHSCRIPT:  # which goes on to replace the children of what it gets
            vars(bare)[compat.CHILDREN] = dict(vars(bare)[compat.CHILDREN])
        return getattr(bare, self.name)(*args) if hasattr(bare, self.name) else bare


class _Region(_Attribute):
    def __init__(self, module: nn.Module, name: str, save_memory: bool) -> None:
        from torchnorm.compiler.tracing import Traces  # Dynamo takes a second to import

        super().__init__(module, name)
        self.traces = Traces(name, save_memory)
        self.called_at = 0
        self.obstacle: str | None = None  # why the last call ran as it always did

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.traces.save_memory)

    def is_watched(self) -> bool:
        """Whether a tool is following the call, which must then see the model's own steps."""
        watched = compat.are_modules_watched()
        if watched:
            self.called_at, self.obstacle = next(_clock), "a tracer, mode or global hook is active"
        return watched

    def run(self, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A checkpoint's second pass must save the same tensors as its first.
        if not (self.obstacle and compat.is_in_backward()):
            self.called_at = next(_clock)
            self.obstacle = None  # if the graph raises
            self.obstacle, result = self.traces.run(self.module, args, kwargs, _install)
            if self.obstacle is None:
                return result
        try:
            return plain(*args, **kwargs)
        except Exception:
            self.traces.excuse()
            raise


class _Method(_Region):
    def __init__(self, module: nn.Module, name: str, save_memory: bool) -> None:
        super().__init__(module, name, save_memory)
        functools.update_wrapper(self, getattr(type(module), name).__get__(module), updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compat.dynamo_callback() is not None:
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        plain = functools.partial(getattr(type(self.module), self.name), self.module)
        # One that is given no tensor, such as freeze_backbone(), is no entry point.
        computes = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        if not computes or self.is_watched():
            return plain(*args, **kwargs)
        return self.run(plain, args, kwargs)


class _Call(_Region):
    """Takes the place in which Module.compile() keeps its function."""

    def __init__(self, module: nn.Module, name: str, save_memory: bool) -> None:
        super().__init__(module, name, save_memory)
        self.pieces: dict[tuple[nn.Module, nn.Module], nn.Module] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        # Under the user's own torch.compile or export, this is not there.
        if torch.compiler.is_compiling() or compat.dynamo_callback() is not None:
            return compat.call_with_hooks(module, args, kwargs)
        if self.is_watched():
            return compat.call_with_hooks(module, args, kwargs)
        if not compat.has_hooks(module):
            return self.run(self._plain, args, kwargs)
        return self._call_with_hooks(args, kwargs)

    def _call_with_hooks(self, args: Any, kwargs: Any) -> Any:
        """torch runs the module's own hooks, around the `forward` that it first looks up."""
        attributes = vars(self.module)
        if "forward" in attributes:
            self.called_at, self.obstacle = next(_clock), "it has a hook and a replaced forward"
            return compat.call_with_hooks(self.module, args, kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            attributes.pop("forward", None)
            return self.run(self._plain, args, kwargs)

        attributes["forward"] = forward
        try:
            return compat.call_with_hooks(self.module, args, kwargs)
        finally:
            if attributes.get("forward") is forward:  # a hook has raised
                del attributes["forward"]

    def _plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """In an nn.Sequential, each norm and the layer after it can still be a region."""
        module = self.module
        sequential = getattr(module.forward, "__func__", None) is nn.Sequential.forward
        if not sequential or len(layers := list(module)) <= 2 or len(args) != 1 or kwargs:  # type: ignore[call-overload]
            return module.forward(*args, **kwargs)
        (value,), known, pieces = args, self.pieces, {}
        while layers:
            layer = layers.pop(0)
            if layers and _is_norm(layer) and not any(map(compat.has_hooks, (layer, layers[0]))):
                pair = (layer, layers.pop(0))
                layer = pieces[pair] = known.get(pair) or _piece(pair, self.traces.save_memory)
                layer.training = module.training
            value = layer(value)
        self.pieces = pieces
        return value


def _piece(layers: tuple[nn.Module, ...], save_memory: bool) -> nn.Module:
    piece = nn.Sequential(*layers)
    _install(piece, save_memory)
    return piece
