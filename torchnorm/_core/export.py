"""The layers as standard operators, for torch.export, ONNX and torch.jit.trace."""

from torch import Tensor

from torchnorm._core import compat, reference, stock
from torchnorm._core.call import Operands, Running, Settings


def normalise(operands: Operands, settings: Settings, running: Running) -> Tensor:
    """torch's own norm and bookkeeping wherever they mean the same, since runtimes can fold it."""
    plain = operands.residual is operands.mask is None and settings.activation == "identity"
    if plain and compat.is_exporting():  # quantisers go by the class in a node's label
        compat.export_as_stock()
    cumulative = settings.batch_statistics and running.momentum is None
    if operands.mask is not None or settings.ranks is not None or cumulative:
        alone = operands._replace(residual=None, slopes=None)
        z = reference.normalise(alone, settings.without_activation(), running)
    else:
        if running.batches is not None:
            running.batches.add_(1)
        z = stock.norm(operands, settings, running)
    return reference.epilogue(z, operands, settings)
