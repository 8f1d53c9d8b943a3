"""The `qnets` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import itertools
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import qnets
from qnets.files import check_writable, is_same_file, replacing

DATA_SETS = ("mnist", "mnist-sample", "fashion-mnist", "cifar10")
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
    name = options.data if options.data in DATA_SETS else Path(options.data).resolve().name
    if options.data not in DATA_SETS and not Path(options.data).is_dir():
        raise ValueError(f"{options.data!r} is neither a folder nor one of {', '.join(DATA_SETS)}")
    check_writable(_unused(name, ".qnet")[0])
    import torch

    if options.data in DATA_SETS:
        train, test = getattr(qnets.data, name.replace("-", "_"))()
    else:
        train, test = qnets.data.image_folder(options.data, size=32, batch_size=64)
    torch.manual_seed(options.seed)
    builder: Any = {
        "mnist": qnets.models.mlp,
        "mnist-sample": qnets.models.mlp,
        "fashion-mnist": qnets.models.mnist_cnn,
    }.get(options.data)
    shape = {} if builder else {"in_channels": train.x.shape[1], "classes": len(train.classes)}
    models = {kind: (builder or qnets.models.small_cifar)(kind == "binary", **shape) for kind in ("float", "binary")}
    comparison = qnets.compare(models, train.augmented() if name == "cifar10" else train, test, epochs=options.epochs)
    print(comparison)
    if any(history.interrupted for history in comparison.histories.values()) and "binary" not in comparison.results:
        raise KeyboardInterrupt
    plot, model = _unused(name, ".png", ".qnet")
    qnets.freeze(models["binary"], test.x, classes=test.classes).save(model)
    comparison.plot(plot, name)
    print(f"Wrote {plot} and {model}")


def info(options: argparse.Namespace) -> None:
    """Show a model's layers, kernels and size."""
    print(qnets.load(options.model))


def predict(options: argparse.Namespace) -> None:
    """Classify the rows of a CSV file, or images, to CSV."""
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
    import functools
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
