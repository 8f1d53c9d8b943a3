"""A run's state at the end of an epoch, as a file that `torch.load(weights_only=True)` opens."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qnets.files import StrPath, replacing
from qnets.quantizers import Estimator, Quantizer
from qnets.training.history import History
from qnets.training.ranks import Ranks

VERSION = 1
# Settings that make two modules different though their tensors have the same shapes.
SETTINGS = (
    "threshold", "bits", "ratio", "kernel_size", "stride", "padding", "dilation", "groups", "pad_value", "weight_lims",
    "p", "estimator", "function",
)  # fmt: skip


@dataclass
class RunState:
    """All that the next epoch depends on. Random generators are not here: each epoch reseeds them from `seed`."""

    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    settings: dict[str, Any]  # others that a resumed run must share, by their description
    seed: int
    history: History
    stopped: bool = False

    def follow(self, callback: Callable[[History], Any], ranks: Ranks) -> None:
        """Calls back on the first rank, and gives all ranks its answer and its changes to rates and estimators."""
        # Only True stops the run, NumPy's or torch's too, and not a count that something like `write` returned.
        stopped = ranks.rank == 0 and callback(self.history) in (True,)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.stopped, rates, estimators = ranks.first((stopped, rates, list(map(_numbers, self._estimators()))))
        self._set_estimators(estimators)
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def save(self, path: StrPath) -> None:
        state = {
            "qnets_checkpoint": VERSION,
            "identity": self._identity(),
            "model": self.model.state_dict(),
            "estimators": [_numbers(estimator) for estimator in self._estimators()],
            "optimizer": _without_numpy(self.optimizer.state_dict()),
            "scheduler": _without_numpy(self.scheduler.state_dict()) if self.scheduler else None,
            "seed": self.seed,
            "history": asdict(self.history),
            "stopped": self.stopped,
        }
        content = io.BytesIO()  # torch.save would garble the error of a full disk
        torch.save(state, content)
        with replacing(path) as file:
            file.write(content.getbuffer())

    def restore(self, path: StrPath) -> None:
        """Takes up the run in the file, after making sure that it is whole and is this run."""
        state = _read(Path(path))
        for name, ours in self._identity().items():
            if state["identity"].get(name, ours) != ours:
                raise ValueError(f"{path} is the checkpoint of another {name}; give this run a new path")
        self.model.load_state_dict(state["model"])
        self._set_estimators(state["estimators"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        self.seed, self.history, self.stopped = state["seed"], History(**state["history"]), state["stopped"]

    def _estimators(self) -> list[Any]:
        return [module.estimator for module in self.model.modules() if isinstance(module, Quantizer)]

    def _set_estimators(self, fields: list[dict[str, float]]) -> None:
        for estimator, numbers in zip(self._estimators(), fields, strict=True):
            vars(estimator).update(numbers)

    def _identity(self) -> dict[str, Any]:
        modules = [
            (name, type(module).__name__, [_described(vars(module).get(setting)) for setting in SETTINGS])
            for name, module in self.model.named_modules()
        ]
        shapes = [(name, list(getattr(value, "shape", ()))) for name, value in self.model.state_dict().items()]
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        return {
            "model": [modules, shapes],
            "optimizer": [type(self.optimizer).__name__, groups],
            "scheduler": type(self.scheduler).__name__,
            **self.settings,
        }


def _described(setting: Any) -> str:
    """A function by its name, and an estimator by its kind, since its numbers may change within a run."""
    return (
        type(setting).__name__
        if isinstance(setting, Estimator)
        else getattr(setting, "__name__", None) or str(setting).partition(" at 0x")[0]
    )


def _numbers(estimator: Any) -> dict[str, float]:
    """The fields that a callback may have changed between epochs."""
    return {name: _without_numpy(value) for name, value in vars(estimator).items() if isinstance(value, Real)}


def _without_numpy(state: Any) -> Any:
    """A schedule written with NumPy leaves its scalars in the state, and `weights_only` would refuse them."""
    if type(state) is dict:
        return {key: _without_numpy(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_without_numpy, state))
    return state.item() if isinstance(state, np.generic) else state


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not test the checksums that torch.save writes
            if archive.testzip():
                raise ValueError("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["qnets_checkpoint"]
    except Exception as error:  # a damaged file raises whatever its parser trips on
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged or is not a qnets checkpoint ({reason}); it was left as it is") from error
    if version != VERSION:
        raise ValueError(
            f"{path} has checkpoint format {version}, and this qnets reads format {VERSION}; upgrade qnets"
        )
    return state
