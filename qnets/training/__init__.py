"""The training loop and its metrics."""

from qnets.backends.cpu.allocator import reusing_memory
from qnets.training.distillation import Teacher
from qnets.training.history import History
from qnets.training.loop import train_model
from qnets.training.metrics import accuracy, evaluate, predict

__all__ = ["History", "Teacher", "accuracy", "evaluate", "predict", "reusing_memory", "train_model"]
