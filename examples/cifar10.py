"""Trains a float and a binary network on CIFAR-10, plots both, and compares their accuracy, size and speed."""

import argparse
import copy
import functools
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LambdaLR

import qnets
from qnets import models, optim
from qnets.training.devices import choose_device

NETWORKS = {  # builder, batch size
    "small": (models.small_cifar, 256),
    "wide": (functools.partial(models.resnet, widths=(128, 384, 384), depth=(2, 6, 4), pooled_stem=True), 512),
    "resnet": (models.resnet, 256),
    "binarynet": (models.binarynet, 50),
    "baseline-mlp": (models.baseline_mlp, 32),
    "baseline-cnn": (models.baseline_cnn, 32),
}

device = choose_device()
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument(
    "--network",
    choices=NETWORKS,
    default="wide" if device.type == "cuda" else "small",
    help="the last three keep their published recipes",
)
parser.add_argument("--epochs", type=int, default=40 if device.type == "cuda" else 3, help="passes over the data")
parser.add_argument("--data", type=Path, help="where CIFAR-10 is kept, or a folder of images sorted by class")
parser.add_argument("--only", choices=["float", "binary"], help="train one of the two")
parser.add_argument("--seed", type=int, default=0, help="for the weights and the order of batches")
parser.add_argument("--output", default="cifar10.png", help="where the plot goes")
args = parser.parse_args()
build, batch_size = NETWORKS[args.network]

is_image_folder = args.data and not any(args.data.glob("cifar-10-*")) and any(args.data.glob("*/*"))
try:
    load = functools.partial(qnets.data.image_folder, size=32) if is_image_folder else qnets.data.cifar10
    train, test = load(args.data, batch_size=batch_size)
except (OSError, ValueError) as error:
    parser.exit(1, f"{error}\n")
train.x, test.x = train.x.expand(-1, 3, -1, -1), test.x.expand(-1, 3, -1, -1)  # in case they are grey

torch.manual_seed(args.seed)
classes = len(train.classes)
if args.network.startswith("baseline"):
    networks, recipe = {"float": build(classes=classes)}, {"optimizer": functools.partial(torch.optim.Adam, fused=True)}
else:
    networks = {
        kind: build(kind == "binary", classes=classes) for kind in ([args.only] if args.only else ["float", "binary"])
    }
    recipe = {
        "optimizer": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True),
        "scheduler": lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + 0.0001 * step)),
        "schedule_by": "batch",
    }
if args.network in ("small", "wide", "resnet"):
    train = train.augmented(flip=True, shift=3)
    recipe = {"optimizer": optim.MuonRecipe(0.007, smoothing=0.1) if args.network == "wide" else optim.MuonRecipe()}

for name, network in networks.items():
    few = train.sample(5 * batch_size)
    trial = qnets.train_model(
        copy.deepcopy(network), few, epochs=2, train_rows=1, progress=False, **recipe | {"settle": False}
    )
    minutes = trial.times[-1] / few.rows * (train.rows + test.rows / 3) * args.epochs / 60
    print(
        f"Expect about {minutes:.0f} min for {args.epochs} epochs of the {name} {args.network} network on {device}",
        flush=True,
    )

comparison = qnets.compare(networks, train, test, epochs=args.epochs, train_rows=2000, **recipe)
print(comparison)
comparison.plot(args.output, f"{args.data.resolve().name if is_image_folder else 'CIFAR-10'}, {args.network} network")
print(f"Wrote {args.output}")
