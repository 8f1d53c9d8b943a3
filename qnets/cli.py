"""The `qnets` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import functools
import itertools
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import qnets
from qnets.files import check_writable, is_same_file, replacing

DATA_SETS = ("mnist", "mnist-sample", "fashion-mnist", "cifar10")
TABLE_STEPS = 10_000
SUFFIXES = {"onnx": ".onnx", "qonnx": ".qonnx.onnx", "c": ".c", "rules": ".rules.txt"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or a numbered one such as cuda:1, got {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qnets", description="Train, inspect, run and export binary and ternary networks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, takes_model: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        if takes_model:
            added.add_argument("model", type=Path, metavar="MODEL.qnet")
        return added

    options = command(compare, takes_model=False)
    options.add_argument("data", help=f"{', '.join(DATA_SETS)}, or a folder with a subfolder of images for each class")
    options.add_argument("--epochs", type=_positive, default=15)
    options.add_argument("--seed", type=int, default=0)
    options = command(train, takes_model=False)
    options.add_argument(
        "data", help=f"{', '.join(DATA_SETS)}, a folder with a subfolder for each class, or a CSV file"
    )
    options.add_argument("--target", metavar="COLUMN", help="the column of a CSV file to predict")
    options.add_argument("--task", choices=["classes", "regression"], help="what a target of whole numbers stands for")
    options.add_argument("--ignore", action="append", metavar="COLUMN", help="a column that is no feature")
    options.add_argument("--categorical", action="append", metavar="COLUMN", help="a column whose numbers are codes")
    options.add_argument(
        "--size", type=_positive, help="the side to which a folder's images are resized; by default 32"
    )
    options.add_argument("--epochs", type=_positive, help="by default 15, or for a CSV file as its size suits")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument(
        "-o", "--output", type=Path, help="by default, a new file named after the data, in this folder"
    )
    command(info)
    options = command(predict)
    options.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="one CSV file, or images and folders of them"
    )
    options.add_argument("--ignore", action="append", default=[], metavar="COLUMN", help="a column that is no feature")
    options.add_argument("-o", "--output", type=Path, help="the CSV file to write; standard output by default")
    options.add_argument("--device", type=_device, default="cpu", help="cpu, cuda or cuda:N")
    options = command(export)
    options.add_argument("--to", required=True, choices=SUFFIXES)
    options.add_argument(
        "-o", "--output", type=Path, help="by default, a new file named after the model, in this folder"
    )
    options = command(bench)
    options.add_argument("--batch-size", type=_positive, nargs="+", default=[1, 256])
    options.add_argument("--threads", type=_positive, help="the most to use on the CPU")
    options.add_argument("--device", type=_device, default="cpu", help="cpu, cuda or cuda:N")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        sys.stdout = None
    except (OSError, ValueError, TypeError, FloatingPointError, ModuleNotFoundError, MemoryError) as error:
        print(f"qnets: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def compare(options: argparse.Namespace) -> None:
    """Train a float and a binary network, and write the plot and the packed model into this folder."""
    name = _name_of(options.data)
    check_writable(_unused(name, ".qnet")[0])
    import torch

    data, test, build = _images(options.data, size=32)
    torch.manual_seed(options.seed)
    models = {kind: build(kind == "binary") for kind in ("float", "binary")}
    comparison = qnets.compare(models, data, test, epochs=options.epochs)
    print(comparison)
    if any(history.interrupted for history in comparison.histories.values()) and "binary" not in comparison.results:
        raise KeyboardInterrupt
    plot, model = _unused(name, ".png", ".qnet")
    qnets.freeze(models["binary"], test.x, classes=test.classes).save(model)
    comparison.plot(plot, name)
    print(f"Wrote {plot} and {model}")


def train(options: argparse.Namespace) -> None:
    """Train one binary or ternary network on images or a table, and write the packed model."""
    is_table = options.data not in DATA_SETS and Path(options.data).is_file()
    name = Path(options.data).stem if is_table else _name_of(options.data)
    given = {key: value for key in ("target", "task", "ignore", "categorical", "size") if (value := vars(options)[key])}
    suited = given.keys() - {"size"} if is_table else set() if options.data in DATA_SETS else {"size"}
    if unsuited := given.keys() - suited:
        raise ValueError(f"--{min(unsuited)} does not apply to {options.data}")
    if is_table and not options.target:
        raise ValueError(f"name the column of {options.data} to predict, with --target")
    if options.output and is_same_file(options.output, options.data):
        raise ValueError(f"the output would replace the data {options.data}")
    check_writable(options.output or _unused(name, ".qnet")[0])
    import torch

    from qnets.training.history import shown

    torch.manual_seed(options.seed)
    if is_table:
        data, test = qnets.data.table(options.data, **given, seed=options.seed)
        model = qnets.models.tabular(data.x, data.y, task="classes" if data.classes else "regression")
        epochs = min(100, max(10, TABLE_STEPS // len(data)))
    else:
        data, test, build = _images(options.data, options.size or 32)
        model, epochs = build(True), 15
    if qnets.train_model(model, data, test, epochs=options.epochs or epochs).interrupted:
        raise KeyboardInterrupt
    packed = qnets.freeze(model, data.x, classes=data.classes)
    packed.save(path := options.output or _unused(name, ".qnet")[0])
    figures = ", ".join(f"{figure} {shown(figure, value)}" for figure, value in qnets.evaluate(packed, test).items())
    print(f"On {test.rows:,} held-out rows: {figures}\nWrote {path}, with {packed.nbytes:,} bytes of weights")


def _name_of(data: str) -> str:
    if data not in DATA_SETS and not Path(data).is_dir():
        raise ValueError(f"{data!r} is neither a folder nor one of {', '.join(DATA_SETS)}, nor for train a CSV file")
    return data if data in DATA_SETS else Path(data).resolve().name


def _images(data: str, size: int) -> tuple[Any, Any, Any]:
    """(train, test, the builder of a network that suits them)."""
    if data in DATA_SETS:
        first, test = getattr(qnets.data, data.replace("-", "_"))()
    elif size < 8:
        raise ValueError(f"--size must be at least 8, got {size}")
    else:
        first, test = qnets.data.image_folder(data, size=size, batch_size=64)
    models = qnets.models
    build = {"mnist": models.mlp, "mnist-sample": models.mlp, "fashion-mnist": models.mnist_cnn}.get(data)
    build = build or functools.partial(models.small_cifar, in_channels=first.x.shape[1], classes=len(first.classes))
    return first.augmented() if data == "cifar10" else first, test, build


def info(options: argparse.Namespace) -> None:
    """Show a model's layers, kernels and size."""
    print(qnets.load(options.model))


def predict(options: argparse.Namespace) -> None:
    """Predict for the rows of a CSV file, or for images, to CSV."""
    from qnets.predicting import input_files, predictions_csv

    if options.output:
        if any(is_same_file(options.output, path) for path in (options.model, *input_files(options.inputs))):
            raise ValueError(f"the output would replace the input {options.output}")
        check_writable(options.output)
    packed = qnets.load(options.model)
    if options.device != "cpu":
        from qnets.gpu_arrays import OnGpu

        packed = OnGpu(packed, options.device)
    text = predictions_csv(packed, options.inputs, options.ignore)
    with replacing(options.output) if options.output else nullcontext(sys.stdout.buffer) as file:
        file.write(text.encode(errors="backslashreplace"))
        file.flush()


def export(options: argparse.Namespace) -> None:
    """Write a model as ONNX, QONNX, C or rules."""
    path = options.output or _unused(options.model.stem, SUFFIXES[options.to], *[".h"] * (options.to == "c"))[0]
    if is_same_file(path, options.model):
        raise ValueError(f"the output would replace the model {options.model}")
    written = getattr(qnets.export, f"to_{options.to}")(qnets.load(options.model), path)
    print("Wrote", " and ".join(map(str, written if options.to == "c" else [path])))


def bench(options: argparse.Namespace) -> None:
    """Time a model on random inputs."""
    import statistics

    import numpy as np

    from qnets.timing import take_turns

    packed = qnets.load(options.model)
    packed.threads = options.threads or packed.threads
    place, send, wait = f"up to {packed.threads} threads", lambda x: x, lambda: None
    if options.device != "cpu":
        from qnets.gpu_arrays import OnGpu

        gpu = OnGpu(packed, options.device)
        place, send, wait = gpu.name, gpu.send, gpu.wait
    for size in options.batch_size:
        pixels = np.random.default_rng(0).integers(0, 256, (size, *packed.graph.input_shape), np.uint8)
        call = functools.partial(packed, send(pixels if packed.graph.pixels else pixels / np.float32(255)))
        seconds = statistics.median(take_turns({"": call}, wait=wait)[""])
        print(f"batch {size}, {place}: {seconds * 1e3:.3f} ms, {size / seconds:,.0f} a second")


def _unused(stem: str, *suffixes: str) -> list[Path]:
    """Paths in this folder, numbered if need be, so that a name we chose never replaces a user's file."""
    for number in itertools.count(1):
        paths = [Path(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for suffix in suffixes]
        if not any(path.exists() for path in paths):
            break
    return paths
