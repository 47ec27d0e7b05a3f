"""A module that holds settings and a fit, and keeps the fit through casts, copies and checkpoints.

A fit is a summary of the data, from which fitting can go on, and the coefficients solved from it.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from torchnorm.layers.base import FX_LEAF
from torchnorm.scalers import _ranks, _stored
from torchnorm.scalers._inputs import Names

M = TypeVar("M", bound="FittedModule")
Fit = dict[str, Tensor]


class NotFittedError(RuntimeError, ValueError, AttributeError):
    """scikit-learn expects the last two, and `hasattr` the last."""


class _Uncastable(Tensor):
    """FSDP and DDP cast a module's buffers behind its back, by assigning to their `data`. Of such
    an assignment, this takes only the device."""

    __torch_function__ = nn.Parameter.__torch_function__  # so that results are plain tensors

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        kept = value if value.dtype == self.dtype else self.to(value.device)
        Tensor.data.__set__(self, kept)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _uncastable(self.clone())


def _uncastable(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(_Uncastable) if type(tensor) is Tensor else tensor


class FittedModule(nn.Module):
    """The fit is float64 buffers, which are empty until there is one. They are replaced all at
    once, when nothing can fail any more."""

    _KIND: ClassVar[str]
    _SUMMARY: ClassVar[Any]
    _SHAPES: ClassVar[_stored.Shapes]
    _MIXES_FEATURES: ClassVar[bool] = False
    _buffers: dict[str, Tensor]  # type: ignore[assignment]
    feature_names_in_: Names
    _float32_run: float
    _assessed_version: int

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.__dict__.update(FX_LEAF)
        self._configure(**arguments)
        self._dtype = torch.get_default_dtype()  # of the output, for integer input
        # The header is made when the module is saved, and its buffers stay empty. They are there
        # because torch.distributed.checkpoint knows a module's keys by its buffers.
        for name in (*self._SHAPES, *_stored.HEADER_KEYS):
            self.register_buffer(name, _uncastable(torch.empty(0, dtype=torch.float64)))
        self.__dict__.update(feature_names_in_=None, _float32_run=0, _assessed_version=0)
        _watch_for_ddp()

    def __setstate__(self, state: Any) -> None:
        if "_given" in state:
            super().__setstate__(state)
        else:
            self._migrate_pickle(state)
        _watch_for_ddp()

    def _migrate_pickle(self, state: Any) -> None:
        """From one that holds a fit of format version 1."""
        settings, fit = state["_settings"], state["_buffers"]
        FittedModule.__init__(self, channel_dim=state["channel_dim"], **settings)
        buffers = {name: t.to(fit["samples"].device) for name, t in self._buffers.items()}
        super().__setstate__(state | {"_buffers": buffers, "_given": self._given})
        del self.__dict__["_float32_serves"]
        header = _stored.header(self._KIND, settings, state["feature_names_in_"])
        stored = {**fit, **header, "format_version": torch.tensor(1)}
        self._adopt(*_stored.read(stored, self._KIND, settings, self._SHAPES))

    # What a scaler defines.

    def _check(self, *args: Any, **settings: Any) -> dict[str, Any]:
        """The settings as plain Python values. Raises if one is not valid."""
        raise NotImplementedError

    def _solve(self, summary: Any) -> Fit:
        """The buffers that are not in the summary."""
        raise NotImplementedError

    def _assess(self, fit: Fit) -> float:
        """How many terms of an output float32 may add up in one run. 0 rules float32 out.
        Raises if even float64 cannot apply this fit."""
        raise NotImplementedError

    # Settings.

    def _configure(self, channel_dim: int, **given: Any) -> None:
        if not isinstance(channel_dim, int) or isinstance(channel_dim, bool):
            raise TypeError(f"channel_dim must be an int, got {channel_dim!r}")
        self._settings = self._check(**given)
        self._given, self.channel_dim = given, channel_dim

    def extra_repr(self) -> str:
        arguments = {**self._settings, "channel_dim": self.channel_dim}
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())

    # Reading the fit.

    @property
    def is_fitted(self) -> bool:
        return self._buffers["samples"].shape != (0,)

    @property
    def n_features_in_(self) -> int:
        return self._buffer("samples").size(0)

    @property
    def n_samples_seen_(self) -> Tensor:
        """For each feature."""
        return self._fitted("samples").long()

    def __getattr__(self, name: str) -> Any:
        """Python comes here after a property's NotFittedError, which Module would hide."""
        attribute = getattr(type(self), name, None)
        if isinstance(attribute, property):
            return attribute.__get__(self)
        return super().__getattr__(name)

    def _fitted(self, name: str) -> Tensor:
        """A buffer as a plain tensor."""
        return self._buffer(name).detach()

    def _buffer(self, name: str) -> Tensor:
        tensor = self._buffers[name]
        if not torch.jit.is_tracing() and tensor.shape == (0,):
            raise NotFittedError(
                f"this {self._KIND} is not fitted yet: call fit, or load a fitted state dict"
            )
        _stored.require_float64(name, tensor)
        return tensor

    def _summary(self) -> Any:
        return self._SUMMARY._make(map(self._fitted, self._SUMMARY._fields))

    @property
    def _device(self) -> torch.device:
        return self._buffers["samples"].device

    # Changing the fit.

    def _complete(self, summary: Any) -> Fit:
        return summary._asdict() | self._solve(summary)

    def _adopt(self, fit: Fit, names: Names) -> None:
        run = self._assess(fit) if fit["samples"].numel() else 0
        device = fit["samples"].device if self._device.type == "meta" else self._device
        # Each buffer gets memory of its own, as safetensors wants, and none is an inference
        # tensor, which autograd would refuse.
        with torch.inference_mode(False):
            copies = {
                name: _uncastable(t.to(device, memory_format=torch.contiguous_format, copy=True))
                for name, t in fit.items()
            }
        self._buffers.update(copies)
        version = copies["samples"]._version
        self.__dict__.update(feature_names_in_=names, _float32_run=run, _assessed_version=version)

    def _forget(self) -> None:
        self._adopt({name: self._buffers[name].new_empty(0) for name in self._SHAPES}, None)

    def _reassess(self) -> None:
        """DDP and checkpoint loaders write another fit into the buffers, and tell nobody."""
        samples = self._buffers["samples"]
        written = not samples.is_inference() and samples._version != self._assessed_version
        if written and not samples.is_meta:
            run = self._assess(self._buffers)
            self.__dict__.update(_float32_run=run, _assessed_version=samples._version)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """The fit follows the module's device, and never its dtype."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return _uncastable(moved if moved.dtype == tensor.dtype else tensor.to(moved.device))

        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._device)).dtype
        return super()._apply(move, recurse)

    # Checkpoints.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        header = _stored.header(self._KIND, self._settings, self.feature_names_in_)
        destination.update({prefix + key: tensor for key, tensor in header.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes all of a fit, of whatever size, or none of it."""
        reports = (missing_keys, unexpected_keys, error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *reports)
        keys = (*_stored.HEADER_KEYS, *self._SHAPES)
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        unexpected_keys.extend(prefix + key for key in state if key not in keys)
        if state.keys().isdisjoint(keys):
            missing_keys.extend(prefix + key for key in keys)
            return
        try:
            self._adopt(*_stored.read(state, self._KIND, self._settings, self._SHAPES))
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or self._KIND}: {error}")


# DistributedDataParallel broadcasts buffers, and aborts if their sizes differ between ranks. It
# calls no method of the module first, but torch has a hook for the moment when it takes the module.


@functools.cache
def _watch_for_ddp() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: Any, name: str, child: nn.Module) -> None:
    wrapping = isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module"
    if wrapping and not _even_out(parent, child):
        # There may yet be a fit before the first step.
        parent._awaits_fits = True
        parent.register_forward_pre_hook(_before_first_step)


def _before_first_step(ddp: Any, _: Any) -> None:
    if ddp._awaits_fits and ddp.will_sync_module_buffers():
        ddp._awaits_fits = False
        _even_out(ddp, ddp.module)


def _even_out(ddp: Any, model: nn.Module) -> bool:
    """Returns whether all of the model's scalers are now fitted."""
    scalers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, FittedModule) and f"{name}.samples" not in ddp.parameters_to_ignore
    ]
    for scaler in scalers:
        with torch.cuda.device_of(next(model.parameters())):  # where NCCL sends objects from
            _ranks.even_out(scaler, ddp.process_group)
    return all(scaler.is_fitted for scaler in scalers)
