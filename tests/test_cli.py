import csv
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import qnets
from qnets.cli import main

CLASSES = ["=1+1", *"123456789"]


@pytest.fixture(autouse=True)
def packed(trained_mlp, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packed = qnets.freeze(trained_mlp, digits[1].x / 255, classes=CLASSES)
    packed.save("net.qnet")
    return packed


def write_images(folder, digits, count):
    for index, (image, label) in enumerate(zip(digits[1].x[:count], digits[1].y, strict=False)):
        Path(folder, str(label.item())).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).convert("RGB").save(Path(folder, str(label.item()), f"{index}.png"))


def test_help_loads_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qnets", "--help"], capture_output=True, text=True
    )
    assert "predict" in shown.stdout
    assert "numpy" not in shown.stderr


def test_compare_writes_a_plot_and_a_model_beside_older_ones(digits, capsys):
    Path("mnist-sample.qnet").write_text("precious")
    assert main(["compare", "mnist-sample", "--epochs", "1"]) == 0
    assert Path("mnist-sample.qnet").read_text() == "precious"
    assert f"{qnets.accuracy(qnets.load('mnist-sample-2.qnet'), digits[1]):.2%}" in capsys.readouterr().out
    assert Path("mnist-sample-2.png").exists()


def test_compare_on_a_folder(digits):
    write_images("mine", digits, 70)
    assert main(["compare", "mine", "--epochs", "1"]) == 0
    assert qnets.load("mine.qnet").graph.classes == tuple("0123456789")


@pytest.mark.parametrize("header", [False, True])
def test_predict_on_csv(header, packed, digits):
    rows = digits[1].x[:20].flatten(1).tolist()
    if header:
        rows = [["id", *(f"pixel{n}" for n in reversed(range(784)))], *([7, *row[::-1]] for row in rows)]
    Path("in.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    assert main(["predict", "net.qnet", "in.csv", "-o", "out.csv"]) == 0
    found = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [int(row["label"]) for row in found] == packed(digits[1].x[:20] / 255).argmax(1).tolist()
    assert {row["class"] for row in found if row["label"] == "0"} == {"'=1+1"}


def test_predict_on_images(packed, digits, capsys):
    write_images("@images", digits, 20)
    assert main(["predict", "net.qnet", "@images"]) == 0
    found = sorted(csv.DictReader(capsys.readouterr().out.splitlines()), key=lambda row: int(Path(row["file"]).stem))
    assert [int(row["label"]) for row in found] == packed(digits[1].x[:20] / 255).argmax(1).tolist()
    assert found[0]["file"].startswith("'@")


def test_info_export_and_bench(capsys):
    for arguments in (["info"], ["bench"], *(["export", "--to", target] for target in ("onnx", "qonnx", "c", "rules"))):
        assert main([*arguments, "net.qnet"]) == 0
    assert {path.name for path in Path().iterdir()} == {
        f"net.{end}" for end in ("qnet", "onnx", "qonnx.onnx", "c", "h", "rules.txt")
    }
    assert "ternary weights" in (printed := capsys.readouterr().out)
    assert "batch 256" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info absent.qnet", "no file"),
        ("info few.csv", "not a .qnet"),
        ("predict net.qnet few.csv", "2 feature columns"),
        ("predict net.qnet net.qnet", "cannot read the image"),
        ("predict net.qnet few.csv -o few.csv", "replace the input"),
        ("export net.qnet --to onnx -o net.qnet", "replace the model"),
        ("export net.qnet --to c -o absent/net.c", "cannot write"),
        ("compare nowhere", "neither a folder"),
    ],
)
def test_a_mistake_is_one_line(line, message, capsys):
    Path("few.csv").write_text("a,b\n1,2\n")
    assert main(line.split()) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
