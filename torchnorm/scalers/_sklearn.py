"""What scikit-learn asks of a transformer. It is imported only by methods that it alone calls."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchnorm.scalers._fitted import FittedModule

T = TypeVar("T", bound="Transformer")
_CONTAINERS = ("default", "pandas", "polars")


class Transformer(FittedModule):
    _output: str | None = None  # what set_output asked for

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, as they were given."""
        return {**self._given, "channel_dim": self.channel_dim}

    def set_params(self: T, **params: Any) -> T:
        """Changes settings. A fit becomes the one that its data would have given with them."""
        known = self.get_params()
        if unknown := params.keys() - known.keys():
            raise ValueError(
                f"{self._KIND} has the settings {', '.join(known)}, got {min(unknown)!r}"
            )
        trial = copy.copy(self)
        trial._configure(**known | params)
        fit = None
        if self.is_fitted and trial._settings != self._settings:
            fit = trial._complete(self._summary())
        self._configure(**known | params)
        if fit is not None:
            self._adopt(fit, self.feature_names_in_)
        return self

    def set_output(self: T, *, transform: str | None = None) -> T:
        """With "pandas" or "polars", `transform` and `fit_transform` return such a frame, and with
        "default" a tensor. Calling the scaler always returns a tensor."""
        if transform is not None:
            if transform not in _CONTAINERS:
                raise ValueError(f"transform must be one of {_CONTAINERS}, got {transform!r}")
            self._output = transform
        return self

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """The names of the output's features, given those of the input if the fit saw none."""
        features, names = self.n_features_in_, self.feature_names_in_
        if input_features is not None:
            if names is not None and list(input_features) != names:
                raise ValueError(f"input_features is not equal to feature_names_in_, {names}")
            names = list(input_features)
            if len(names) != features:
                raise ValueError(
                    f"input_features should have length equal to {features}, got {len(names)}"
                )
        return np.array(self._names_out(names or [f"x{i}" for i in range(features)]), dtype=object)

    def _names_out(self, names: list[str]) -> list[str]:
        return names

    def _frame_library(self, data: Any, dimensions: int) -> str | None:
        """Whose frame the output for `data` is. `sklearn.set_config` does not count for tensors."""
        container = self._output
        if container is None and not isinstance(data, Tensor) and sys.modules.get("sklearn"):
            container = sys.modules["sklearn"].get_config()["transform_output"]
        if container in (None, "default"):
            return None
        if dimensions != 2 or self.channel_dim % 2 != 1:
            raise ValueError(
                f"a {container} frame must have 2 dimensions and a column for each feature, got "
                f"{dimensions} and channel_dim={self.channel_dim}"
            )
        return container

    def _in_container(self, y: Tensor, data: Any) -> Any:
        if (library := self._frame_library(data, y.dim())) is None:
            return y
        from torchnorm.scalers import _frames

        values = (y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True)
        return _frames.make(values, list(self.get_feature_names_out()), library, data)

    def __sklearn_clone__(self: T) -> T:
        """Keeps the device, the dtype and the container too."""
        twin = copy.deepcopy(self)
        twin._forget()
        return twin

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(allow_nan=not self._MIXES_FEATURES),
        )


def setting(name: str) -> Any:
    """A constructor's argument as an attribute."""
    return property(
        lambda scaler: scaler._settings[name],
        lambda scaler, value: scaler.set_params(**{name: value}),
    )
