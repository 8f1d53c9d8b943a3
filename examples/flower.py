"""Trains a float and a ternary network on eight petals of points, plots both, and writes the ternary one as rules."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import nn

import qnets
from qnets import FeatureQuantizer, QuantDense

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)


def flower(points=900, petals=8):
    petal, noise = torch.arange(points) % petals, torch.randn(3, points)
    upright = torch.complex(torch.tanh(noise[0] - 1) + 4 + 0.05 * noise[1], 0.3 * noise[2])
    return torch.view_as_real(upright * torch.exp(2j * math.pi * petal / petals)), petal


train, test = qnets.data.Batches(*flower(), 100, shuffle=True), qnets.data.Batches(*flower(), 100)
models = {
    "float": nn.Sequential(nn.Linear(2, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 8)),
    "ternary": nn.Sequential(
        FeatureQuantizer(2, 25, train.x),
        QuantDense(50, 20),
        QuantDense(20, 20),
        QuantDense(20, 8, output_quantizer=None),
    ),
}
comparison = qnets.compare(models, train, test, epochs=args.epochs)
print(comparison)
comparison.plot("flower.png", "Flower")

ticks = torch.linspace(-5.5, 5.5, 300)
grid = torch.cartesian_prod(ticks, ticks)
figure = Figure(figsize=(9, 4.7), layout="constrained")
colours = {"cmap": "tab10", "vmin": 0, "vmax": 9}
for axis, (name, model) in zip(figure.subplots(1, 2), models.items(), strict=True):
    regions = qnets.predict(model, grid).view(300, 300).T
    axis.pcolormesh(ticks.numpy(), ticks.numpy(), regions.numpy(), alpha=0.3, **colours)
    axis.scatter(*test.x.T.numpy(), c=test.y.numpy(), s=5, **colours)
    axis.set(title=name, xlabel="x", ylabel="y", aspect="equal")
qnets.plots.save(figure, "flower-regions.png")

rules = qnets.export.to_rules(comparison["ternary"].packed, "flower-rules.txt", features=["x", "y"])
print("\n".join(str(rules).splitlines()[:8]), "...", sep="\n")
print(f"The rules' test accuracy: {(rules(test.x).argmax(1) == test.y.numpy()).mean():.2%}")
print("Wrote flower.png, flower-regions.png and flower-rules.txt")
