"""`train_model`: epochs, with what comes before, between and after them."""

import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from tqdm.auto import tqdm

from qnets.files import StrPath
from qnets.layers import QuantLayer
from qnets.layers.inspection import check_finite, check_module, evaluating
from qnets.optim import default_optimizer, default_schedule, smoothed_cross_entropy
from qnets.training.checkpoint import RunState
from qnets.training.devices import choose_device, has_convolutions, has_fast_bfloat16, resident, reusing_memory
from qnets.training.distillation import Teacher
from qnets.training.epoch import Stepper
from qnets.training.feeding import Data, Sample
from qnets.training.history import History
from qnets.training.meter import Loss
from qnets.training.metrics import evaluate, settle_batchnorms
from qnets.training.ranks import Ranks, whole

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
        bfloat16: Whether training steps use autocast. By default convolutional models do, on hardware that has it.
        seed: Seeds the order of batches and any noise. By default it is drawn from torch's generator.
        settle: Whether to measure batchnorm statistics anew after the last epoch. The default recipe does.
        train_rows: At most about this many training rows are measured after each epoch; `None` means all.
        record_flips: Whether to record the share of quantized weights that change in each epoch.
        callback: Called with the history after each epoch, on the first rank. Returning True stops the run.
        checkpoint: A file that is saved after each epoch, and from which the run resumes if it exists.
        progress: Whether to show a bar. It shows on a terminal or in a notebook, never in a log.
    """
    _check_arguments(model, train, test, epochs, schedule_by, train_rows)
    device = choose_device(device)
    ranks = Ranks.join(device)
    model.to(device)
    train, test = resident(train, device), resident(whole(test), device)
    teacher = Teacher(teacher) if isinstance(teacher, nn.Module) else teacher
    if teacher:
        teacher.model.to(device)
    smoothed = smoothed_cross_entropy if optimizer is None and loss is cross_entropy else loss
    settle = optimizer is None if settle is None else settle
    bfloat16 = has_fast_bfloat16(device) and has_convolutions(model) if bfloat16 is None else bfloat16
    seed = ranks.first(int(torch.randint(2**31, ())) if seed is None else seed)
    with _seeded(seed, 0, train, device):
        steps = operator.length_hint(train) or sum(1 for _ in train)

    if optimizer is None and scheduler is None:
        scheduler, schedule_by = lambda made: default_schedule(made, epochs * steps), "batch"
    optimizer, scheduler = optimizer_and_scheduler(model, optimizer, scheduler, epochs * steps)
    by_batch = schedule_by == "batch" if schedule_by else isinstance(scheduler, OneCycleLR | CyclicLR)
    run = RunState(model, optimizer, scheduler, seed, History())
    if checkpoint and ranks.first(Path(checkpoint).exists()):
        run.restore(checkpoint)
        if run.history.epochs > epochs:
            raise ValueError(f"{checkpoint} is already at epoch {run.history.epochs}, past epochs={epochs}")

    history, measured = run.history, Sample(whole(train), train_rows)
    stepper = Stepper(
        model, ranks.wrap(model), optimizer, scheduler if by_batch else None, smoothed, teacher, device, bfloat16, ranks
    )
    quiet = None if progress and ranks.rank == 0 else True  # None: unless on a terminal
    try:
        with reusing_memory(), tqdm(total=epochs * steps, initial=history.epochs * steps, unit="batch", disable=quiet) as bar:
            while (epoch := len(history.times)) <= epochs and not run.stopped:
                started, before = time.perf_counter(), _quantized_weights(model) if record_flips else {}
                with _seeded(run.seed, epoch, train, device):
                    if epoch:
                        stepper.run_epoch(train, epoch, bar)
                    if settle and 0 < epoch == epochs:
                        settle_batchnorms(model, Sample(whole(train), SETTLING_ROWS))
                    ranks.align_buffers(model)
                    check_finite(model)
                    _record(history, model, measured, test, loss, ranks, before, started)
                scores = history.test_acc or history.train_acc
                bar.set_description(f"epoch {epoch}/{epochs}, {'test' if history.test_acc else 'train'} {scores[-1]:.2%}")
                if epoch and scheduler and not by_batch:
                    scheduler.step(*history.losses[-1:] if isinstance(scheduler, ReduceLROnPlateau) else ())
                if epoch and callback:
                    run.stopped = ranks.first(ranks.rank == 0 and bool(callback(history)))
                if checkpoint and ranks.rank == 0:
                    run.save(checkpoint)
    except KeyboardInterrupt:
        history.interrupted = True
    model.eval()
    return history


def _check_arguments(model: Any, train: Any, test: Any, epochs: Any, schedule_by: Any, train_rows: Any) -> None:
    check_module(model)
    for name, data in ("train", train), ("test", () if test is None else test):
        if isinstance(data, Iterator):
            raise TypeError(f"{name} is a one-shot iterator, but each epoch reads it again; pass list({name}) or a loader")
        if not hasattr(data, "__iter__"):
            raise TypeError(f"{name} must be an iterable of (x, y) batches, such as a DataLoader, got {type(data).__name__}")
    if not (isinstance(epochs, int) and epochs >= 0):
        raise ValueError(f"epochs must be a whole number from 0 up, got {epochs!r}")
    if schedule_by not in (None, "epoch", "batch"):
        raise ValueError(f'schedule_by must be "epoch" or "batch", got {schedule_by!r}')
    if train_rows is not None and train_rows < 1:
        raise ValueError(f"train_rows must be positive, or None for all, got {train_rows!r}")
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer) and layer.weight.element_size() < 4:
            raise TypeError(f"layer {name!r} has {layer.weight.dtype} weights, in which small steps vanish; use model.float()")


def optimizer_and_scheduler(model: nn.Module, optimizer: Any, scheduler: Any, steps: int) -> tuple[Optimizer, LRScheduler | None]:
    """Makes whichever was given as a function, and checks that they belong to each other and to the model."""
    if optimizer is None:
        optimizer = default_optimizer(model, steps)
    elif not isinstance(optimizer, Optimizer):
        optimizer = optimizer(model.parameters())
    elif set(model.parameters()).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer holds none of this model's parameters; was it made for another model?")
    elif optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to its parameters' device
    if scheduler is not None and not isinstance(scheduler, LRScheduler):
        scheduler = scheduler(optimizer)
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ValueError("the scheduler belongs to another optimizer; pass that one as optimizer=")
    return optimizer, scheduler


@contextmanager
def _seeded(seed: int, epoch: int, train: Any, device: torch.device) -> Iterator[None]:
    """Makes an epoch depend on (seed, epoch) alone: on every rank, and whether or not the run was resumed."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(epoch_seed := hash((seed, epoch)))
        for source in (train, getattr(train, "sampler", None)):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)
            if isinstance(generator := getattr(source, "generator", None), torch.Generator):
                generator.manual_seed(epoch_seed)
        yield


def _quantized_weights(model: nn.Module) -> dict[str, Tensor]:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLayer)}
    with evaluating(model):
        return {name: layer.factored_weight()[0] for name, layer in layers.items() if layer.weight_quantizer.levels}


def _record(
    history: History,
    model: nn.Module,
    measured: Sample,
    test: Data | None,
    loss: Loss,
    ranks: Ranks,
    weights_before: dict[str, Tensor],
    started: float,
) -> None:
    """Measures first and appends last, so that Ctrl-C leaves lists of one length."""
    train_loss, train_acc, rows = evaluate(model, measured, loss, "the training data", ranks)
    tested = None if test is None else evaluate(model, test, loss, "the test data", ranks)
    now = _quantized_weights(model) if weights_before else {}
    flips = {name: float((now[name] != before).float().mean()) for name, before in weights_before.items()}

    history.train_rows = rows if measured.capped else None
    history.losses.append(train_loss)
    history.train_acc.append(train_acc)
    if tested:
        history.test_losses.append(tested[0])
        history.test_acc.append(tested[1])
    for name, share in flips.items():
        history.flips.setdefault(name, []).append(share)
    history.times.append(time.perf_counter() - started)
