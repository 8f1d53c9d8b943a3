import pytest
import torch

from qnets import History, plots


def test_curves_have_a_panel_for_each_split(tmp_path):
    history = History(train_acc=[0.1, 0.9], losses=[2.0, 0.5], times=[0, 1], train_rows=500)
    figure = plots.loss_curves({"_a $\\bad$": history})
    (axis,) = figure.axes
    assert (axis.get_ylabel(), list(axis.lines[0].get_ydata())) == ("Train loss (500 rows)", [2, 0.5])
    plots.save(figure, tmp_path / "loss.svg")
    assert "_a" in axis.get_legend().get_texts()[0].get_text()


def test_an_image_grid_is_labelled(digits):
    x, y = next(iter(digits[1]))
    assert [axis.get_title() for axis in plots.image_grid(x[:3], y, "abcdefghij").axes] == ["h", "c", "b"]
    with pytest.raises(ValueError, match="channels first"):
        plots.image_grid(x.movedim(1, -1))


def test_a_confusion_matrix_has_true_classes_as_rows():
    figure = plots.confusion_matrix([0, 0, 1], torch.tensor([[0.0, 1], [0, 1], [0, 1]]), ["no", "yes"])
    assert figure.axes[0].images[0].get_array().tolist() == [[0, 2], [0, 1]]
