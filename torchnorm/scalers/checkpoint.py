"""Restores scalers from a checkpoint of torch.distributed.checkpoint."""

from typing import Any

from torch.distributed.checkpoint import DefaultLoadPlanner

from torchnorm.scalers._stored import HEADER_KEYS


class LoadPlanner(DefaultLoadPlanner):
    """Pass one to `torch.distributed.checkpoint.load`, then hand the state dict to the model.

    That function fills tensors that already have the right size, and a new scaler's are empty.
    This planner gives each scaler's entries new memory of the size that the checkpoint has.
    """

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for key, entry in self.state_dict.items():
            module, dot, _ = key.rpartition(".")
            of_a_scaler = all(module + dot + name in self.state_dict for name in HEADER_KEYS)
            if of_a_scaler and key in metadata.state_dict_metadata:
                entry.data = entry.new_empty(metadata.state_dict_metadata[key].size)
