"""Tables with categories, text labels and data frames, from the file to `qnets predict`."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qnets
from qnets.cli import main
from qnets.data import Batches, table, table_rows

CITIES = {"Oslo": 20_000, "Rome": 0, "None": -20_000}


class Frame:
    """All that qnets asks of a data frame."""

    def __init__(self, columns=(), **more):
        self.table = dict(columns, **more)
        self.columns = list(self.table)

    def __getitem__(self, name):
        return self.table[name]

    def __array__(self):
        return np.array(list(self.table.values()), object).T


@pytest.fixture(autouse=True)
def houses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, lines = np.random.default_rng(0), [",id,area,city,price,kind"]
    for row in range(300):
        area, city = rng.integers(30, 200), rng.choice(list(CITIES))
        cells = ["NA" if row % 50 == 7 else area, "?" if row % 50 == 9 else city, 500 * area + CITIES[city] + row]
        lines.append(",".join(map(str, [row, f"h{row}", *cells, "dear" if cells[2] > 60_000 else "cheap"])))
    Path("houses.csv").write_text("\n".join(lines))


def test_a_table_has_numbers_categories_and_gaps():
    train, test = table("houses.csv", "kind", ignore=["id", "Price"])
    assert train.features == test.features == ["area", ("city", "None"), ("city", "Oslo"), ("city", "Rome")]
    assert (train.classes, train.rows, test.rows) == (["cheap", "dear"], 240, 60)
    x = torch.cat([train.x, test.x])
    assert x[:, 0].isnan().sum() == (x[:, 1:].sum(1) == 0).sum() == 6
    Path("new.csv").write_text("City;other;AREA\nOslo;x;3,5\nBern;y;\n;z;7\n")
    expected = [[3.5, 0, 1, 0], [np.nan, 0, 0, 0], [7, 0, 0, 0]]
    np.testing.assert_array_equal(table_rows("new.csv", train.features), expected)
    frame = Frame(city=["Oslo", "Bern", None], area=[3.5, np.nan, 7])
    np.testing.assert_array_equal(table_rows(frame, train.features), expected)


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        ([-1, 1], ["-1", "1"]),
        (np.arange(12.0), list(map(str, range(12)))),
        (["none", "soft", "hard"], ["hard", "none", "soft"]),
        ([0.5, 1, 2], None),
        (range(100, 160), None),
    ],
)
def test_a_target_is_classes_or_amounts(targets, classes):
    assert table(Frame(x=range(60), y=np.resize(targets, 60)), "y")[0].classes == classes


@pytest.mark.parametrize(
    ("columns", "message", "settled"),
    [
        ({"y": [3, 4, 8] * 20}, "codes or amounts", {"task": "regression"}),
        ({"y": [f"${n}" for n in range(60)]}, "plain numbers", {"task": "classes"}),
        ({"y": ["a", "b", None] * 20}, "'y' in data row 3 is empty", None),
        ({"y": ["a"] * 60}, "nothing to learn", None),
        ({"name": [f"n{n}" for n in range(60)]}, "names or dates", {"ignore": "name"}),
        ({"doors": [2, 3, 4, "5more"] * 15}, "holds '5more'.*categorical", {"categorical": ["doors"]}),
    ],
)
def test_a_doubtful_table_is_refused_until_it_is_settled(columns, message, settled):
    frame = Frame({"x": range(60), "y": ["a", "b"] * 30} | columns)
    with pytest.raises(ValueError, match=message):
        table(frame, "y")
    assert not settled or table(frame, "y", **settled)[0].rows == 48


@pytest.mark.parametrize(("target", "other"), [("price", "kind"), ("kind", "price")])
def test_from_a_file_to_predictions(target, other, capsys):
    assert main(f"train houses.csv --target {target} --ignore id --ignore {other} --epochs 20".split()) == 0
    assert re.search("r2 0.[89]" if target == "price" else "accuracy (9|100)", capsys.readouterr().out)
    Path("new.csv").write_text("city,note,area\nOslo,a,150\nNone,b,80\nBern,c,100\n,d,100\n")
    assert main(["predict", "houses.qnet", "new.csv"]) == 0
    rows = [list(row.values())[1:] for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert rows[2] == rows[3]
    if target == "price":
        assert [float(row[0]) for row in rows[:2]] == pytest.approx([95_000, 20_000], abs=10_000)
    else:
        assert rows[:2] == [["1", "dear"], ["0", "cheap"]]
    Path("new.csv").write_text("area\n150\n")
    assert main(["predict", "houses.qnet", "new.csv"]) == 1
    assert "no column 'city'" in capsys.readouterr().err


def test_train_on_a_folder(digits):
    for index, image in enumerate(digits[1].x[:10]):
        Path("mine", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"mine/{'ab'[index % 2]}/{index}.png")
    assert main(["train", "mine", "--size", "8", "--epochs", "1", "-o", "net.qnet"]) == 0
    assert (graph := qnets.load("net.qnet").graph).input_shape == (1, 8, 8)
    assert graph.classes == ("a", "b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("houses.csv", "--target"),
        ("houses.csv --target cost", "no column 'cost'"),
        ("houses.csv --target kind --size 9", "--size does not apply"),
        ("houses.csv --target kind -o houses.csv", "replace the data"),
        ("mnist-sample --target kind", "--target does not apply"),
        ("absent.csv --target kind", "neither a folder"),
    ],
)
def test_a_mistake_of_train_is_named(line, message, capsys):
    assert main(["train", *line.split()]) == 1
    assert message in capsys.readouterr().err


def test_predict_gives_several_labels_by_name(capsys):
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    qnets.freeze(model, torch.randn(4, 2), classes=["wet", "cold"], task="labels").save("net.qnet")
    Path("new.csv").write_text("a,b\n1,2\n-1,3\n")
    assert main(["predict", "net.qnet", "new.csv"]) == 0
    assert capsys.readouterr().out.split() == ["row,wet,cold", "1,1,1", "2,0,1"]


def test_text_labels_and_whole_inputs():
    ids = np.arange(3)[:, None] + 2**40
    data = Batches(ids, np.array(["dog", "cat", "dog"]))
    assert (data.classes, data.y.tolist(), next(iter(data))[0].tolist()) == (["cat", "dog"], [1, 0, 1], ids.tolist())
    assert Batches(ids, ["dog"] * 3, classes=data.classes).y.tolist() == [1, 1, 1]
    for labels, message in [(["cat", "cow", "dog"], "'cow' is not among"), (["cat", np.nan, "dog"], "label 1 is nan")]:
        with pytest.raises(ValueError, match=message):
            Batches(ids, labels, classes=data.classes)


@pytest.mark.parametrize("library", ["none", "pandas"])
def test_frames_go_where_arrays_do_and_their_columns_by_name(library):
    make = Frame if library == "none" else pytest.importorskip("pandas").DataFrame
    columns = {"count": np.arange(40), "flag": np.arange(40) % 2 == 0, "size": np.linspace(1, 0, 40)}
    frame, turned = make(columns), make(dict(reversed(columns.items())))
    data = Batches(frame, labels := make({"y": ["even", "odd"] * 20})["y"], 8)
    model = qnets.models.tabular(frame, labels, hidden=16)
    qnets.train_model(model, data, epochs=10)
    for either in model, qnets.freeze(model, frame):
        assert qnets.predict(either, turned).tolist() == data.y.tolist()
        with pytest.raises(ValueError, match="in that order"):
            qnets.accuracy(either, Batches(turned, labels))
    with pytest.raises(TypeError, match=r"'y' does not hold numbers.*table"):
        Batches(make({"y": labels}), labels)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_gives_each_class_its_share(seed):
    rng = np.random.default_rng(seed)
    sizes, share = rng.integers(2, 60, rng.integers(2, 9)), rng.uniform(0.1, 0.5)
    y = np.repeat(np.arange(len(sizes)), sizes)
    train, held = Batches(np.arange(len(y)), y).split(share, seed=seed)
    assert sorted([*train.x.tolist(), *held.x.tolist()]) == list(range(len(y)))
    assert held.rows == round(share * len(y))
    assert np.abs(np.bincount(held.y, minlength=len(sizes)) - sizes * held.rows / len(y)).max() < 1


def test_a_category_is_found_as_a_spreadsheet_or_a_typist_writes_it(tmp_path):
    (path := tmp_path / "rows.csv").write_text("lift,code\nTRUE,ab\nfalse,AB\nmaybe,Ab\n")
    features = [("lift", "False"), ("lift", "True"), ("code", "AB"), ("code", "ab")]
    assert qnets.data.table_rows(path, features).tolist() == [[0, 1, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0]]


def test_classes_that_look_alike_are_kept_apart_only_on_request(tmp_path):
    (path := tmp_path / "rows.csv").write_text("size,sold\n" + "1,Yes\n2,yes\n3,No\n" * 3)
    with pytest.raises(ValueError, match="look alike"):
        qnets.data.table(path, "sold")
    assert qnets.data.table(path, "sold", task="classes")[0].classes == ["No", "Yes", "yes"]
