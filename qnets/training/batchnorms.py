"""Which batchnorms a run moves, and measuring theirs anew at its end."""

from torch import nn

from qnets.layers.inspection import evaluating
from qnets.tensors import called, count_rows
from qnets.torch_internals import BatchNorm
from qnets.training.feeding import Data, Sample, arranged

SETTLING_ROWS = 20_000


def start_training(model: nn.Module) -> None:
    """`model.train()`, but for a batchnorm in evaluation mode that was frozen on purpose.

    That shows if its parameters are frozen too, or if all modules but the batchnorms are in training mode. The mode
    alone does not show it, since a model that has been trained or loaded is often left in evaluation mode.
    """
    norms = [module for module in model.modules() if isinstance(module, BatchNorm) and not module.training]
    are_singled_out = all(module.training or isinstance(module, BatchNorm) for module in model.modules())
    frozen = [norm for norm in norms if are_singled_out or {p.requires_grad for p in norm.parameters()} == {False}]
    model.train()
    for norm in frozen:
        norm.eval()


def settle_batchnorms(model: nn.Module, train: Data) -> None:
    """Replaces the running averages, which trail weights that flip, with the final weights' own. Frozen ones stay."""
    start_training(model)
    norms = [norm for norm in model.modules() if isinstance(norm, BatchNorm) and norm.training and norm.momentum != 0]
    momenta, rows = [norm.momentum for norm in norms], 0
    try:
        with evaluating(model):
            for x, _ in arranged(model, Sample(train, SETTLING_ROWS)) if norms else ():
                if count_rows(x) > 1:
                    rows += count_rows(x)
                    for norm in norms:
                        norm.training, norm.momentum = (
                            True,
                            count_rows(x) / rows,
                        )  # a mean in which each row counts once
                    called(model, x)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
