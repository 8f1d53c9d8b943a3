import numpy as np
import pytest
import torch
from random_networks import random_network
from torch import nn

import qnets
from qnets import QuantDense
from qnets.export import ExportError, to_rules
from qnets.graph import reference


@pytest.mark.parametrize("seed", range(30))
def test_rules_give_the_networks_outputs(seed):
    model, x = random_network(seed, dims=0)
    packed = qnets.freeze(model, x)
    assert np.array_equal(to_rules(packed)(x.numpy()), reference.run(packed.graph, x.numpy())[-1])


def test_rules_of_a_trained_network(trained_mlp, digits):
    packed, x = qnets.freeze(trained_mlp, digits[1].x), digits[1].x[:50].numpy()
    assert np.array_equal(to_rules(packed)(x), packed(x))


def test_rules_read_as_text(tmp_path):
    hidden = QuantDense(3, 1, batchnorm=False, init=lambda w: w.copy_(torch.tensor([[1, -1, 1]])))
    last = QuantDense(1, 2, batchnorm=False, output_quantizer=None, init=lambda w: w.copy_(torch.tensor([[1], [-1]])))
    packed = qnets.freeze(nn.Sequential(qnets.Binarize(0.5), hidden, last), torch.rand(2, 3), classes=["ill", "well"])
    to_rules(packed, tmp_path / "rules.txt", features=["fever", "appetite", "a\nb"])
    assert (tmp_path / "rules.txt").read_text().splitlines() == [
        "h1_0 = at least 2 of these 3:",
        "    fever > 0.5, appetite <= 0.5, 'a\\nb' > 0.5",
        "score(ill) = -1 + 2 * how many of these 1:",
        "    h1_0",
        "score(well) = -1 + 2 * how many of these 1:",
        "    not h1_0",
    ]


def test_missing_values_in_rules():
    x = torch.randn(50, 2).masked_fill(torch.rand(50, 2) < 0.3, torch.nan)
    model = nn.Sequential(qnets.FeatureQuantizer(2, 3, missing_indicator=True), QuantDense(8, 9), QuantDense(9, 2))
    rules = to_rules(qnets.freeze(model, x))
    assert np.array_equal(rules(x.numpy()), model.eval()(x).detach())
    assert "x0 is missing" in str(rules)


def test_other_networks_are_refused_by_layer(tiny):
    with pytest.raises(ExportError, match="layer '0'"):
        to_rules(qnets.freeze(tiny, torch.randn(2, 8)))


def test_rules_use_the_features_that_the_model_knows():
    model = nn.Sequential(qnets.Binarize(0.5), QuantDense(2, 2, output_quantizer=None))
    packed = qnets.freeze(model, torch.rand(2, 2), features=["area", ("city", "Oslo")])
    assert to_rules(packed).features == ["area", "city=Oslo"]
    assert to_rules(packed, features=["a", "b"]).features == ["a", "b"]
