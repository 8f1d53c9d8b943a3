"""The model, the NumPy reference and the engine must agree."""

import os

import numpy as np
import pytest
import torch
from random_networks import random_network

import qnets
from qnets.graph import reference


@pytest.mark.parametrize("seed", range(int(os.environ.get("QNETS_TEST_SEEDS", 80))))
def test_random_networks_keep_their_hidden_bits(seed):
    model, x = random_network(seed)
    with torch.no_grad():
        hidden, logits = model[:-1](x), model(x)
    assert torch.equal(qnets.freeze(model[:-1], x)(x), hidden)
    packed = qnets.freeze(model, x)
    torch.testing.assert_close(packed(x), logits, rtol=1e-5, atol=1e-5 * (1 + logits.abs().max()))
    assert np.array_equal(packed(x.numpy()), reference.run(packed.graph, x.numpy())[-1])
