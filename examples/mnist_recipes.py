"""Other ways to train on MNIST: the binary CNN with the default recipe or with Bop, and a sparse MLP."""

import argparse

import torch
from torch import nn

import qnets
from qnets import Binarize, L0Gate, QuantDense, Sign

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe", choices=["cnn", "bop", "sparse"])
parser.add_argument("--epochs", type=int, help="10, or 20 for the sparse MLP")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--validate", action="store_true", help="measure on a sixth of the training data, for tuning")
parser.add_argument("--sample", action="store_true", help="use the 8,000 digits that ship with qnets")
parser.add_argument("--output", help="a .qnet file for the packed model, which takes 8-bit pixels")
args = parser.parse_args()
args.epochs = args.epochs or (20 if args.recipe == "sparse" else 10)

train, test = (qnets.data.mnist_sample if args.sample else qnets.data.mnist)(
    batch_size=256 if args.recipe == "sparse" else 64
)
if args.validate:
    train, test = train.split(1 / 6)
torch.manual_seed(args.seed)
model, options = qnets.models.mnist_cnn(), {}

if args.recipe == "bop":
    optimizer = qnets.optim.Bop.for_model(model, gamma=1e-3, threshold=1e-6)
    schedule = qnets.optim.default_schedule(optimizer, args.epochs * len(train))
    options = {"optimizer": optimizer, "scheduler": schedule, "schedule_by": "batch", "settle": True}

if args.recipe == "sparse":
    gated = {"weight_quantizer": Sign(), "weight_sparsifier": L0Gate(0.0)}
    model = nn.Sequential(
        nn.Flatten(), Binarize(), QuantDense(784, 256, **gated), QuantDense(256, 10, output_quantizer=None, **gated)
    )
    options = {"loss": lambda logits, y: nn.functional.cross_entropy(logits, y) + 9e-6 * qnets.l0_penalty(model)}

history = qnets.train_model(model, train, test, epochs=args.epochs, **options)
packed = qnets.freeze(model, test.x)
weights = torch.cat(
    [layer.quantized_weight().flatten() for layer in model if isinstance(layer, qnets.layers.QuantLayer)]
)
print(f"Accuracy: {history.test_acc[-1]:.2%}, and packed: {qnets.accuracy(packed, test):.2%}")
print(f"Zero weights: {(weights == 0).float().mean():.1%}. Training took {sum(history.times):.0f} s.")
if args.output:
    packed.save(args.output)
