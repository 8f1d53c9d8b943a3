import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import qnets
from qnets import QuantDense, Sign

pytestmark = pytest.mark.filterwarnings("ignore:quantize")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.sign = function, Sign()

    def forward(self, x):
        return self.function(self, x)


def block():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


# One example is (5, 8).
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("build", "macs"),
    [
        (lambda: nn.GRU(8, 6, batch_first=True), {32: 5 * 3 * 6 * (8 + 6)}),
        (lambda: nn.LSTM(8, 6, batch_first=True, bidirectional=True), {32: 2 * 5 * 4 * 6 * (8 + 6)}),
        (block, {32: 5 * (4 * 64 + 2 * 128) + 2 * 5 * 5 * 8}),
        (lambda: nn.ConvTranspose1d(5, 4, 3, 2), {32: 8 * 5 * 4 * 3}),
        (lambda: parametrizations.spectral_norm(nn.Linear(8, 3)), {32: 5 * 8 * 3}),
        (lambda: Calls(lambda _, x: torch.einsum("ntc,nsc->nts", x, x)), {32: 5 * 5 * 8}),
        (lambda: Calls(lambda _, x: nn.functional.bilinear(x, x, torch.ones(3, 8, 8))), {32: 5 * 3 * 64}),
        (lambda: Calls(lambda _, x: torch.ones(5, 5).to_sparse() @ x[0]), {32: 5 * 5 * 8}),
        (lambda: Calls(lambda self, x: self.sign(x) @ self.sign(x).mT), {1: 5 * 5 * 8}),
        (lambda: qnets.quantize(block(), include="*"), {1: 5 * (3 * 64 + 2 * 128), 32: 5 * 64 + 2 * 5 * 5 * 8}),
        (lambda: qnets.quantize(nn.GRU(8, 6, batch_first=True), include="*"), {1: 5 * 18 * 8, 32: 5 * 18 * 6}),
        (lambda: qnets.quantize(nn.ConvTranspose1d(5, 4, 3), include="*"), {1: 8 * 5 * 4 * 3}),
        (
            lambda: prune.random_unstructured(
                QuantDense(8, 3, weight_quantizer=Sign(), input_quantizer=Sign()), "weight", 0.5
            ),
            {2: 5 * 8 * 3},
        ),
    ],
)
def test_every_product_counts_at_its_width(build, macs, mode):
    model = build()
    with mode():
        assert qnets.summary(model, torch.randn(2, 5, 8)).macs == macs
    assert torch.backends.mkldnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()
