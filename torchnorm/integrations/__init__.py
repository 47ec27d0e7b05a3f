"""What torchnorm knows of other libraries. A file is imported only once its library has been."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Another library's module, and ours that has counterparts for its layers.
_LAYERS = {
    "timm.layers.norm_act": "torchnorm.layers.norm_act",
    "torchvision.ops.misc": "torchnorm.integrations.torchvision",
}
_OPACUS = "torchnorm.integrations.opacus"


def load_layers() -> None:
    for theirs, ours in _LAYERS.items():
        if theirs in sys.modules:  # or else no model holds its layers
            importlib.import_module(ours)


def watch_for_opacus() -> None:
    """Opacus looks layers up by exact type, and never calls us, so it has to be told of ours."""
    if "opacus" in sys.modules:
        importlib.import_module(_OPACUS)
    else:
        sys.meta_path.insert(0, _AfterOpacus())


class _AfterOpacus(importlib.abc.MetaPathFinder):
    """Lets Python find Opacus as usual, and imports our file when its import ends."""

    searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "opacus" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_integrate(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve several modules
                importlib.import_module(_OPACUS)

        spec.loader.exec_module = execute_then_integrate
        return spec
