"""Times each public function at a usual size and at ten times that, and the way from a new process to a prediction."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate

import qnets
from qnets import cli, export, plots


def seconds(job, *arguments, **options):
    start = time.perf_counter()
    with redirect_stdout(StringIO()):
        job(*arguments, **options)
    return time.perf_counter() - start


def model_jobs(scale):
    """On BinaryNet, with about one or ten million weights; rules on an MLP of 25 or 250 units."""
    width = round(128 * (scale / 10) ** 0.5)
    model, x = qnets.models.binarynet(width=width), torch.rand(4, 3, 32, 32)
    packed = qnets.freeze(model, x)
    return {
        "summary": seconds(qnets.summary, model, x),
        "quantize": seconds(qnets.quantize, qnets.models.resnet(False, widths=(width, 2 * width)), include="*"),
        "freeze": seconds(qnets.freeze, model, x),
        "save": seconds(packed.save, "net.qnet"),
        "load and first call": seconds(lambda: qnets.load("net.qnet")(x)),
        "to_onnx": seconds(export.to_onnx, packed, "net.onnx"),
        "to_qonnx": seconds(export.to_qonnx, packed, "net.onnx"),
        "to_c": seconds(export.to_c, packed, "net.c"),
        "to_rules": seconds(
            export.to_rules, qnets.freeze(qnets.models.mlp(hidden=25 * scale), torch.rand(1, 784)), "rules.txt"
        ),
    }


def data_jobs(scale):
    """On 4,000 or 40,000 rows of digits, and 1,000 or 10,000 image files."""
    digits = qnets.data.mnist_sample()[0].sample(4000)
    x, y = digits.x.repeat(scale, 1, 1, 1), digits.y.repeat(scale)
    rows = "".join(",".join(map(str, row)) + "\n" for row in np.column_stack([digits.y, digits.x.flatten(1)]).tolist())
    Path("digits.csv").write_text("label," + ",".join(f"pixel{index}" for index in range(784)) + "\n" + rows * scale)
    for index in range(1000 * scale):
        (folder := Path(f"images{scale}", str(y[index].item()))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index, 0].numpy()).save(folder / f"{index}.png")
    model, data = qnets.models.mlp(), qnets.data.Batches(x, y, shuffle=True)
    (packed := qnets.freeze(model, x)).save("mlp.qnet")
    return {
        "digits_csv": seconds(qnets.data.digits_csv, "digits.csv"),
        "image_folder": seconds(qnets.data.image_folder, f"images{scale}"),
        "an augmented pass": seconds(lambda: sum(1 for _ in data.augmented())),
        "accuracy": seconds(qnets.accuracy, model, data),
        "accuracy, packed": seconds(qnets.accuracy, packed, data),
        "qnets predict, CSV": seconds(cli.main, ["predict", "mlp.qnet", "digits.csv", "-o", "labels.csv"]),
        "qnets predict, images": seconds(cli.main, ["predict", "mlp.qnet", f"images{scale}", "-o", "labels.csv"]),
        "confusion matrix": seconds(lambda: plots.save(plots.confusion_matrix(y, y), "plot.png")),
        "image grid": seconds(lambda: plots.save(plots.image_grid(x, y), "plot.png")),
    }


def in_new_process(*arguments, **variables):
    return seconds(
        subprocess.run, [sys.executable, *arguments], env=os.environ | variables, check=True, capture_output=True
    )


with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
    # The first pass loads and compiles.
    _, usual, large = (model_jobs(scale) | data_jobs(scale) for scale in (1, 1, 10))
    table = [(name, usual[name], large[name]) for name in usual]
    print(tabulate(table, ["job", "s", "s at ten times the size"], floatfmt=".3f"))
    predict = "import numpy, qnets; qnets.load('net.qnet')(numpy.zeros((1, 3, 32, 32)))"
    for state in ("cold", "warm"):
        taken = in_new_process("-c", predict, NUMBA_CACHE_DIR="cache")
        print(f"A new process to BinaryNet's first prediction, cache {state}: {taken:.2f} s")
    print(f"qnets --help: {in_new_process('-m', 'qnets', '--help'):.2f} s")
