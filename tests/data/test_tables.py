import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qnets
from qnets.predicting import predictions_csv
from qnets.readers import read_table

NAN = np.nan


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "x.csv").write_bytes(text.encode())
        return tmp_path / "x.csv"

    return write


class Spy:
    """A packed model that keeps what it was given."""

    def __init__(self, model, example, **names):
        self.packed = qnets.freeze(model, example, **names)
        self.graph = self.packed.graph

    def __call__(self, x):
        self.given = x.reshape(len(x), -1)
        return self.packed(x)


def given(path, size=2, features=None, ignored=(), missing=False, example=None):
    """What `qnets predict` hands to a model."""
    example = torch.rand(8, size) if example is None else example
    first = qnets.FeatureQuantizer(size, 1, example, missing_indicator=True) if missing else nn.Flatten()
    model = nn.Sequential(first, nn.Linear(first(example).shape[1], 2))
    predictions_csv(spy := Spy(model, example, features=features), [path], ignored)
    return spy.given


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a,b,\n1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ("a,b\n1,2,\n3,4,,\n", [[1, 2], [3, 4]]),
        ("a;b;\n1;2\n3;4\n", [[1, 2], [3, 4]]),
        ("1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ("a,a\n1,2\n", [[1, 2]]),
        (",a,b\n0,1,2\n", [[1, 2]]),
        (",0,1\n0,5,6\n", None),
        ("label,a,b,Label\nx,1,2,y\n", [[1, 2]]),
        ("label,2019,2020\nx,1,2\n", [[1, 2]]),
        ("Sales, by year\n\nYear,2024,\nlabel,a,b\n7,1,2\n", None),
        ("Sales, by year\n\nMade 2024-01-05\n,,\nlabel,a,b\n7,1,2\n", [[1, 2]]),
        ("Sales\n1,2\n", [[1, 2]]),
        ("sep=;\r\na;b\r\n1;2\r\n", [[1, 2]]),
        ("a|b\n1|2\n", [[1, 2]]),
        ('a, b ,label\n 1 , "2","x;y;z\nw"\n', [[1, 2]]),
        ("a,b\n0,1\n0.5,2.5\n", [[0, 1], [0.5, 2.5]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("0,1\n0.5,0.25\n", None),
        ("a;b\n3,87;4.499\n5,85;1.004.368,5\n", [[3.87, 4499], [5.85, 1004368.5]]),
        ("3,5;4,5\n", [[3.5, 4.5]]),
        ("a\tb\n1,5\t1 234\n", [[1.5, 1234]]),
        ('a,b\n"1,234",0.5\n', [[1234, 0.5]]),
        ('a,b\n"3,87",4.499\n', [[3.87, 4499]]),
        ("a,b\n1.234,4.499\n", [[1.234, 4.499]]),
        ("a;b;label\n1;4.499;3,87\n", [[1, 4499]]),
        ("a;b\n" + "1;4.499\n" * 2000 + "0,5;1\n", [[1, 4499]] * 2000 + [[0.5, 1]]),
        ("a,b\n" + "1,2\n" * 2000 + "2.5,3\n", [[1, 2]] * 2000 + [[2.5, 3]]),
        ("a,b\n123456789012345678901234,−1E+05\n", [[1.2345678901234568e23, -1e5]]),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_file_gives_its_own_numbers_or_is_refused(text, rows, written):
    if rows is None:
        with pytest.raises(ValueError, match=r"x\.csv"):
            given(written(text))
    else:
        np.testing.assert_array_equal(given(written(text)), np.float32(rows))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("None,7\n1,2\n", "'column0' in data row 1 holds 'None'"),
        ("NA,NA\n1,2\n", "data row 1 holds 'NA'"),
        ("a,b\n1,2\n?,?\n", "data row 2 holds '\\?'"),
        ("what,7\n1,2\n", "holds 'what'"),
        ("what,\n1,2\n", "holds 'what'"),
        ("1,2\na,b\n3,4\n", "holds 'a'"),
        ("a,b\nx,y\n3,4\n", "holds 'x'"),
        ("a,b\n1,2\n#3,4\n", "holds '#3'"),
        ("a,b\n1_0,2\n", "holds '1_0'"),
        ("1\n1,2\n3,4\n", "differ in"),
        ("a,b\n1,2\n3\n", "differ in"),
        ("a,b\n1,5,2\n", "differ in"),
        ('a,b,label\n1,2,"x\n3,4,y\n', "end of data"),
        ("a;b\n4.499;2\n", "'4.499'.*thousands or a fraction"),
        ('a,b\n"4,499",2\n', "thousands or a fraction"),
        ('a,b,label\n4.499,2,"1,2"\n', "thousands or a fraction"),
        ("a;b\n3,87;4.5\n", "holds '4.5'"),
        ("a,b\n1e39,2\n", "range of float32"),
        ("inf,inf\n1,2\n", "range of float32"),
        ("0,1,2,3\n4,5,6,7\n", "data or a header"),
    ],
)
def test_a_doubtful_file_is_refused(text, message, written):
    with pytest.raises(ValueError, match=message):
        given(written(text))


@pytest.mark.parametrize(
    ("text", "size", "rows"),
    [
        ("None,7\n,\n\n1,#N/A\n", 2, [[NAN, 7], [NAN, NAN], [1, NAN]]),
        ("NA,NA\n1,2\n", 2, [[NAN, NAN], [1, 2]]),
        ("1,,\n2,,\n", 2, [[1, NAN], [2, NAN]]),
        ("a\n1\n\n3\n\n", 1, [[1], [NAN], [3]]),
        ("0,1,2,3\n1,2,3,4.5\n", 4, [[1, 2, 3, 4.5]]),
        (",0,1,2,3\n0,1,2,3,4\n", 4, [[1, 2, 3, 4]]),
    ],
)
def test_no_row_is_lost_or_invented(text, size, rows, written):
    np.testing.assert_array_equal(given(written(text), size, missing=True), rows)


def test_rows_keep_their_numbers_past_an_empty_one(written):
    text = predictions_csv(qnets.freeze(nn.Linear(2, 2), torch.rand(1, 2)), [written("a,b\n1,2\n,\n\n3,4\n,\n")])
    assert [row["row"] for row in csv.DictReader(text.splitlines())] == ["1", "3"]


@pytest.mark.parametrize(
    ("features", "text"),
    [
        (["width", "height"], "height,width\n2,1\n"),
        (["petal_width", "Größe"], "id, GRÖSSE ,id,Petal\u00a0Width\nx,2,y,1\n"),
        (["label", "b"], "b,Label\n2,1\n"),
        (["t", "T"], "T,t\n2,1\n"),
        (["2019", "2020"], "2020,2019\n2,1\n"),
        (["a", "b"], "Report,made,by,me\nb,a\n2,1\n"),
        (["a", "b"], "1,2\n"),
    ],
)
def test_columns_go_by_name(features, text, written):
    assert given(written(text), features=features).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("features", "text", "message"),
    [
        (["a", "b"], "x,y\n1,2\n", "no column 'a', 'b'; its columns are 'x', 'y'"),
        (["a", "b"], "a,b,a\n1,2,3\n", "more than one column 'a'"),
        (["t", "T"], "t,x\n1,2\n", "only one column for both"),
        (["2019", "2020"], "2020,2021\n1,2\n", "no column '2019'"),
    ],
)
def test_a_missing_or_doubled_column_is_named(features, text, message, written):
    with pytest.raises(ValueError, match=message):
        given(written(text), features=features)


def test_only_pixels_are_rescaled(written):
    unit = torch.rand(8, 1, 1, 2)
    np.testing.assert_allclose(given(written("pixel1,pixel0\n51,255\n"), example=unit), [[1, 0.2]])
    assert given(written("a,b\n51,255\n"), example=unit * 255).tolist() == [[51, 255]]
    assert given(written("51,255\n")).tolist() == [[51, 255]]
    assert given(written("pixel0,pixel1\n51,255\n"), example=unit * 255).tolist() == [[51, 255]]
    np.testing.assert_allclose(given(written("255,51\n"), example=unit), [[1, 0.2]])
    for example in unit * 0, unit * 3 - 1:
        with pytest.raises(ValueError, match="may hold bytes"):
            given(written("51,255\n"), example=example)


def test_images_are_scaled_as_the_example_was(tmp_path):
    Image.fromarray(np.uint8([[255, 51]])).save(path := tmp_path / "x.png")
    unit = torch.linspace(0, 1, 16).view(8, 1, 1, 2)
    np.testing.assert_allclose(given(path, example=unit), [[1, 0.2]])
    assert given(path, example=unit * 255).tolist() == [[255, 51]]
    with pytest.raises(ValueError, match="from -1 to 1"):
        given(path, example=unit * 2 - 1)


@pytest.mark.parametrize("tail", [[], [nn.Sigmoid()], [nn.Sigmoid(), nn.Unflatten(1, (1, 1))]])
def test_one_logit_means_two_classes(tail, written):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), *tail)
    nn.init.ones_(model[0].weight)
    packed = qnets.freeze(model, torch.randn(8, 1), classes=["no", "yes"])
    text = predictions_csv(packed, [written("x\n-2\n0\n0.25\n")])
    assert text.split() == ["row,label,class", "1,0,no", "2,0,no", "3,1,yes"]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_table_reads_back(seed, written):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=rng.integers(2, 9, 2)) * 10.0 ** rng.integers(0, 6)).round(2)
    values[:, 1:][rng.random(values[:, 1:].shape) < 0.2] = NAN
    marks = str.maketrans(".,", rng.choice([".,", ",.", ", ", ".'"]))
    style, empty = rng.choice([".2f", ",.2f"]), rng.choice(["", "NA", "None"])
    rows = [[empty if np.isnan(value) else format(value, style).translate(marks) for value in row] for row in values]
    if has_header := rng.random() < 0.5:
        rows = [["A title"]] * rng.integers(2) + [[f"x{index}" for index in range(values.shape[1])], *rows]
    text, trailing = io.StringIO(), [""] * rng.integers(2)
    csv.writer(text, delimiter=rng.choice([*",;\t|"])).writerows(row + trailing for row in rows)
    table = read_table(written(text.getvalue()))
    assert bool(table.header) == has_header
    np.testing.assert_array_equal(table.numbers(list(range(values.shape[1]))), values.astype(np.float32))
