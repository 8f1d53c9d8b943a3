"""`train_model`: epochs, with what comes before, between and after them."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from tqdm.auto import tqdm

from qnets.files import StrPath, check_writable
from qnets.optim.recipe import default_loss, default_schedule
from qnets.training.arguments import check_arguments, check_functions, optimizer_and_scheduler
from qnets.training.checkpoint import RunState
from qnets.training.devices import choose_device, gains_from_bfloat16, resident, seeded_generators
from qnets.training.distillation import Teacher
from qnets.training.epoch import Stepper
from qnets.training.feeding import Data, Sample
from qnets.training.history import History
from qnets.training.memory import reusing_memory
from qnets.training.meter import Loss
from qnets.training.metrics import settle_batchnorms
from qnets.training.ranks import Ranks, whole
from qnets.training.recorder import Recorder

SETTLING_ROWS = 20_000


def train_model(
    model: nn.Module,
    train: Data,
    test: Data | None = None,
    *,
    epochs: int = 30,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    schedule_by: Literal["epoch", "batch"] | None = None,
    loss: Loss = cross_entropy,
    teacher: nn.Module | Teacher | None = None,
    device: torch.device | str = "auto",
    bfloat16: bool | None = None,
    seed: int | None = None,
    settle: bool | None = None,
    train_rows: int | None = 5_000,
    record_flips: bool = False,
    callback: Callable[[History], bool | None] | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = True,
) -> History:
    """Trains a classifier in place, and leaves it on the device in evaluation mode.

    Ctrl-C keeps the model as it is and returns the history so far. Under `torchrun` the processes share the run.

    Args:
        model: Any module that maps a batch to logits (N, classes).
        train: An iterable of (x, y) batches that can be iterated again. Labels are indices or one-hot rows.
        test: The same, measured before training and after each epoch.
        epochs: Passes over `train`.
        optimizer: Used as it is; or a function from parameters to an optimizer. `None` means the default recipe.
        scheduler: A torch scheduler, or a function from the optimizer to one. It replaces the recipe's schedule.
        schedule_by: When the scheduler steps. By default OneCycleLR and CyclicLR step by batch, others by epoch.
        loss: Maps (logits, labels) to the batch's mean loss. The default recipe smooths `cross_entropy`'s labels.
        teacher: A trained model to distil from, or a `Teacher` with other settings.
        device: "auto" is CUDA or MPS when present, else the CPU.
        bfloat16: Whether training steps use autocast. By default convolutional models do, on hardware that has it,
            but for those that run on bits on a CPU.
        seed: Seeds the order of batches and any noise. By default it is drawn from torch's generator.
        settle: Whether to measure batchnorm statistics anew after the last epoch. The default recipe does.
        train_rows: At most about this many training rows are measured after each epoch; `None` means all.
        record_flips: Whether to record the share of quantized weights that change in each epoch.
        callback: Called with the history after each epoch, on the first rank. Returning True stops the run.
        checkpoint: A file that is saved after each epoch, and from which the run resumes if it exists.
        progress: Whether to show a bar. It shows on a terminal or in a notebook, never in a log.
    """
    check_arguments(model, train, test, epochs, schedule_by, train_rows)
    check_functions(loss, callback)
    device = choose_device(device)
    ranks = Ranks.join(device)
    model.to(device)
    train, test = resident(train, device), resident(whole(test), device)
    teacher = teacher if teacher is None or isinstance(teacher, Teacher) else Teacher(teacher)
    for helper in (loss, teacher and teacher.model):
        if isinstance(helper, nn.Module):
            helper.to(device)
    smoothed = default_loss if optimizer is None and loss is cross_entropy else loss
    settle = optimizer is None if settle is None else settle
    bfloat16 = gains_from_bfloat16(model, device) if bfloat16 is None else bfloat16
    seed = ranks.first(int(torch.randint(2**31, ()) if seed is None else seed))
    with _seeded(seed, 0, train, device):
        steps = operator.length_hint(train) or sum(1 for _ in train)

    if optimizer is None and scheduler is None:
        scheduler, schedule_by = lambda made: default_schedule(made, epochs * steps), "batch"
    optimizer, scheduler = optimizer_and_scheduler(model, optimizer, scheduler, schedule_by, epochs * steps)
    by_batch = schedule_by == "batch" if schedule_by else isinstance(scheduler, OneCycleLR | CyclicLR)
    settings = {
        "number of batches in an epoch": operator.length_hint(train) if by_batch else 0,
        "choice of test= and record_flips=": [test is not None, record_flips],
    }
    run = RunState(model, optimizer, scheduler, settings, seed, History())
    if checkpoint and ranks.rank == 0:
        check_writable(checkpoint)
    if checkpoint and ranks.first(Path(checkpoint).exists()):
        run.restore(checkpoint)
        if run.history.epochs > epochs:
            raise ValueError(f"{checkpoint} is already at epoch {run.history.epochs}, past epochs={epochs}")

    history, recorder = run.history, Recorder(model, Sample(whole(train), train_rows), test, loss, ranks, record_flips)
    stepper = Stepper(
        model, ranks.wrap(model), optimizer, scheduler if by_batch else None, smoothed, teacher, device, bfloat16, ranks
    )
    # None shows the bar on a terminal only, which a notebook is not.
    quiet = (False if "ipykernel" in sys.modules else None) if progress and ranks.rank == 0 else True
    bar = tqdm(total=epochs * steps, initial=history.epochs * steps, unit="batch", disable=quiet)
    try:
        with reusing_memory(), bar:
            while (epoch := len(history.times)) <= epochs and not run.stopped:
                with _seeded(run.seed, epoch, train, device):
                    recorder.begin()
                    if epoch:
                        stepper.run_epoch(train, steps, epoch, bar)
                    if settle and 0 < epoch == epochs:
                        settle_batchnorms(model, Sample(whole(train), SETTLING_ROWS))
                    recorder.end(history)
                bar.set_description(_headline(history, epochs))
                if epoch and scheduler and not by_batch:
                    scheduler.step(*history.losses[-1:] if isinstance(scheduler, ReduceLROnPlateau) else ())
                if epoch and callback:
                    run.follow(callback, ranks)
                if run.stopped and settle and epoch < epochs:
                    settle_batchnorms(model, Sample(whole(train), SETTLING_ROWS))
                    recorder.end(history, again=True)
                if checkpoint and ranks.rank == 0:
                    run.save(checkpoint)
    except KeyboardInterrupt:
        history.interrupted = True
    model.eval()
    return history


@contextmanager
def _seeded(seed: int, epoch: int, train: Any, device: torch.device) -> Iterator[None]:
    """Makes an epoch depend on (seed, epoch) alone: on every rank, and whether or not the run was resumed."""
    with seeded_generators(epoch_seed := hash((seed, epoch)), device):
        for source in (train, getattr(train, "sampler", None)):
            if set_epoch := getattr(source, "set_epoch", None):
                set_epoch(epoch)
            if isinstance(generator := getattr(source, "generator", None), torch.Generator):
                generator.manual_seed(epoch_seed)
        yield


def _headline(history: History, epochs: int) -> str:
    split, scores = ("test", history.test_acc) if history.test_acc else ("train", history.train_acc)
    return f"epoch {history.epochs}/{epochs}, {split} {scores[-1]:.2%}"
