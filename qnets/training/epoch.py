"""One pass over the training data."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm

from qnets.optim.recipe import default_loss
from qnets.training.devices import best_layout
from qnets.training.distillation import Teacher
from qnets.training.feeding import Data, batches, with_last_merged
from qnets.training.meter import BATCHES_AT_ONCE, Loss, Meter
from qnets.training.ranks import ALONE, Ranks, shards_itself
from qnets.training.replay import Replayed


@dataclass
class Stepper:
    """What a training step needs. `replica` is `model` as the ranks share it."""

    model: nn.Module
    replica: nn.Module
    optimizer: Optimizer
    batch_scheduler: LRScheduler | None
    loss: Loss
    teacher: Teacher | None
    device: torch.device
    bfloat16: bool
    ranks: Ranks

    def run_epoch(self, train: Data, steps: int, epoch: int, bar: tqdm) -> None:
        meter = Meter(self.model, self.loss, self.device, f"the training data in epoch {epoch}")
        sharing = ALONE if shards_itself(train) else self.ranks
        live = self.device.type == "cpu" and not bar.disable  # reading would make an accelerator wait
        arrange = None
        self.replica.train()
        passes = Replayed(self.replica, direct=self.loss is default_loss)  # which comes only with the default optimizer
        for all_x, all_y in with_last_merged(batches(train, self.device), steps, 2 * sharing.count):
            if len(all_x) < sharing.count:
                raise ValueError(f"a batch of {len(all_x)} rows cannot be shared among {sharing.count} processes")
            arrange = arrange or best_layout(self.model, all_x)
            x, y = arrange(sharing.share(all_x)), sharing.share(all_y)
            self.optimizer.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
                logits = passes(x)
            loss = meter.add(x, logits, y)
            if live and bar.n % BATCHES_AT_ONCE == 0:
                mean_loss, mean_accuracy, _ = meter.read()
                bar.set_postfix_str(f"loss {mean_loss:.3f}, accuracy {mean_accuracy:.1%}", refresh=False)
            if self.teacher:
                loss = self.teacher.blend(loss, x, logits)
            if sharing.count > 1:
                loss = loss * (sharing.count * len(x) / len(all_x))  # each row counts the same when shares are uneven
            passes.backward(loss)
            self.optimizer.step()
            if self.batch_scheduler:
                self.batch_scheduler.step()
            bar.update()
        self.optimizer.zero_grad()
        meter.read(self.ranks)
