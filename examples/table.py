"""Trains a ternary network on a CSV file of made-up house prices, with categories and gaps, and plots its answers."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import qnets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=60)
args = parser.parse_args()
torch.manual_seed(0)

rng, rates = np.random.default_rng(0), {"centre": 900, "harbour": 700, "suburb": 450, "village": 250}
lines = ["area,district,built,price"]
for _ in range(3000):
    area, district, built = rng.integers(25, 180), rng.choice(list(rates)), rng.integers(1900, 2025)
    price = area * rates[district] * (1 + ((built - 1965) / 110) ** 2) * rng.normal(1, 0.08)
    lines.append(f"{area},{district},{built if rng.random() > 0.1 else ''},{price:.2f}")
Path("made-up-houses.csv").write_text("\n".join(lines))

train, test = qnets.data.table("made-up-houses.csv", target="price")
train, validation = train.split()
model = qnets.models.tabular(train.x, train.y)  # it ends in Denormalize(train.y), so it answers in prices
history = qnets.train_model(model, train, validation, epochs=args.epochs, patience=20)
qnets.plots.save(qnets.plots.metric_curves(history, title="House prices"), "table.png")

packed = qnets.freeze(model, train.x)
packed.save("made-up-houses.qnet")
figures = qnets.evaluate(packed, test)
print(f"Epoch {history.best_epoch} was best. Packed, on the test rows: {figures}")

figure = Figure(figsize=(5.5, 5), layout="constrained")
axis = figure.add_subplot(xlabel="Price", ylabel="Predicted", title=f"Test rows: R² = {figures['r2']:.3f}")
axis.scatter(test.y.numpy(), qnets.predict(packed, test.x).numpy(), s=6)
axis.ticklabel_format(scilimits=(3, 3))
axis.axline((0, 0), slope=1, color="grey", linewidth=1)
qnets.plots.save(figure, "table-prices.png")
print("Wrote table.png and table-prices.png. Now try: qnets predict made-up-houses.qnet made-up-houses.csv")
