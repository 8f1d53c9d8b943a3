"""The packed ternary network, its float twin and gradient boosting on scikit-learn's bundled sets.

Each split holds out a fifth of the rows. Each model takes the settings that do best on a quarter of the rest, is
trained again on all of the rest, and is then measured once.
"""

import argparse
import functools

import numpy as np
import torch
from sklearn import datasets, ensemble
from sklearn.model_selection import ParameterGrid
from tabulate import tabulate

import qnets

SETS = ["iris", "wine", "breast_cancer", "digits", "diabetes"]


def network(train, held_out, *, quantized, epochs, **settings):
    model = qnets.models.tabular(train.x, train.y, quantized=quantized, **settings)
    qnets.train_model(model, train, epochs=epochs, train_rows=2, progress=False)
    figures = qnets.evaluate(qnets.freeze(model, train.x) if quantized else model, held_out)
    return figures.get("accuracy", figures.get("r2"))


def boosting(train, held_out, **settings):
    is_regression = train.y.is_floating_point()
    kind = ensemble.HistGradientBoostingRegressor if is_regression else ensemble.HistGradientBoostingClassifier
    return kind(random_state=0, **settings).fit(train.x, train.y).score(held_out.x, held_out.y)


NETWORKS = {"dropout": [0.1, 0.3], "epochs": [20, 60]}
MODELS = {
    "ternary, packed": (functools.partial(network, quantized=True), NETWORKS),
    "float twin": (functools.partial(network, quantized=False), NETWORKS),
    "gradient boosting": (boosting, {"max_depth": [2, None], "max_iter": [40, 150]}),
}


def measure(name, seed):
    torch.manual_seed(seed)
    train, test = qnets.data.Batches(*getattr(datasets, f"load_{name}")(return_X_y=True), 64).split(0.2, seed=seed)
    for score, grid in MODELS.values():
        scores = [(score(*train.split(0.25, seed=seed), **settings), settings) for settings in ParameterGrid(grid)]
        yield score(train, test, **max(scores, key=lambda pair: pair[0])[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", type=int, default=10)
    args = parser.parse_args()
    rows = []
    for name in args.sets:
        scores = np.array([list(measure(name, seed)) for seed in range(1, args.splits + 1)])
        columns = [*scores.T, scores[:, 0] - scores[:, 1]]
        rows.append([name, *(f"{each.mean():.4f} ± {each.std(ddof=1) / len(each) ** 0.5:.4f}" for each in columns)])
    print(tabulate(rows, ["accuracy or R², ± its standard error", *MODELS, "ternary − twin"]))
