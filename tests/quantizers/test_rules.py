import pytest
import torch
from torch import nn

import qnets
from qnets import (
    STE,
    AbsMean,
    AdaptiveTernary,
    Binarize,
    DoReFa,
    DoReFaWeights,
    Heaviside,
    Identity,
    LearnedSign,
    PolynomialSTE,
    QuantDense,
    Scaled,
    Sign,
    StochasticSTE,
    SwishSTE,
    Ternary,
)
from qnets.layers import plain_torch


def forward_and_gradient(quantizer, x, upstream=None):
    x = torch.as_tensor(x).clone().requires_grad_()
    y = quantizer(x)
    y.backward(torch.ones_like(y) if upstream is None else upstream)
    return y.detach(), x.grad


@pytest.mark.parametrize(
    ("quantizer", "x", "expected"),
    [
        (Sign(), [-1, -0.0, 0, 1], [-1, 1, 1, 1]),
        (Ternary(0.5), [-0.6, -0.5, 0, 0.5, 0.6], [-1, 0, 0, 0, 1]),
        (Heaviside(), [-1, 0, 1e-30], [0, 0, 1]),
        (Binarize(), [-1, 0, 0.1], [-1, -1, 1]),
        (Binarize(0.5), [0.5, 0.6], [-1, 1]),
        (Identity(), [0.25], [0.25]),
        (AbsMean(), [[0.25, -0.75], [3, 0]], [[0, -1], [1, 0]]),
    ],
)
def test_forward_rules(quantizer, x, expected):
    assert forward_and_gradient(quantizer, torch.tensor(x, dtype=torch.float32))[0].tolist() == expected


def test_the_gradient_reaches_the_edge_of_the_width():
    assert forward_and_gradient(Sign(STE(1)), [-1, 1, 1.5])[1].tolist() == [1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_levels_are_exact_for_large_inputs(dtype):
    y, _ = forward_and_gradient(Sign(), torch.tensor([300, torch.inf, -torch.inf], dtype=dtype))
    assert y.dtype == dtype
    assert y.tolist() == [1, 1, -1]


# Computed by running Larq 0.14.0.
X = [-2.5, -1.0, -0.7, -0.3, -0.04, 0.0, 0.02, 0.21, 0.62, 0.9, 1.0, 1.6]
SIGNS, PASSED = [-1] * 5 + [1] * 7, [0, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 2.75, 0]
LARQ = [
    (Sign(1.0), SIGNS, PASSED),
    (Sign(), SIGNS, [*PASSED[:-1], 3]),
    (Sign(PolynomialSTE()), SIGNS, [0, 0, 0.45, 1.4, 2.4, 3, 3.43, 3.16, 1.71, 0.5, 0, 0]),
    (
        Sign(SwishSTE()),
        SIGNS,
        [
            -9.8e-05,
            -0.097496,
            -0.27631,
            1.561976,
            6.126241,
            7.5,
            8.70636,
            5.739212,
            -0.772864,
            -0.652277,
            -0.536229,
            -0.060289,
        ],
    ),
    (Heaviside(1.0), [0] * 6 + [1] * 6, PASSED),
    (Ternary(0.05, 1.0), [-1] * 4 + [0] * 3 + [1] * 5, PASSED),
    (AdaptiveTernary(estimator=1.0), [-1] * 3 + [0] * 5 + [1] * 4, PASSED),
    (
        Scaled(Sign(1.0)),
        [-1.125] * 4 + [-0.0675] + [0.0675] * 3 + [1.03] * 4,
        [0, 0.5625, 0.84375, 1.125, 0.084375, 0.10125, 0.118125, 0.135, 2.3175, 2.575, 2.8325, 0],
    ),
    (DoReFa(2), [0] * 7 + [1 / 3, 2 / 3, 1, 1, 1], [0] * 5 + PASSED[5:]),
    (
        DoReFaWeights(2),
        [-1, -1] + [-1 / 3] * 3 + [1 / 3] * 4 + [1] * 3,
        [
            0.006738,
            0.212836,
            0.482513,
            0.927553,
            1.264934,
            1.520351,
            1.773033,
            1.940302,
            1.587834,
            1.233809,
            1.170599,
            0.457708,
        ],
    ),
]


@pytest.mark.parametrize(("quantizer", "y", "gradient"), LARQ)
def test_larqs_numbers(quantizer, y, gradient):
    found = forward_and_gradient(quantizer, torch.tensor(X).view(3, 4), torch.arange(1, 13).view(3, 4) / 4)
    assert found[0].flatten().tolist() == pytest.approx(y, abs=2e-6)
    assert found[1].flatten().tolist() == pytest.approx(gradient, abs=1e-5)


WEIGHT_RULES = {
    "sign": Sign,
    "heaviside": Heaviside,
    "ternary": lambda e: Ternary(0.05, e),
    "adaptive": lambda e: AdaptiveTernary(0.7, e),
    "absmean": AbsMean,
    "dorefa weights": lambda e: DoReFaWeights(3, e),
    "scaled": lambda e: Scaled(Sign(e)),
    "learned scale": lambda e: Scaled(Ternary(0.05, e), learned=True),
}
ACTIVATION_RULES = {"learned sign": lambda e: LearnedSign(16, e), "dorefa": lambda e: DoReFa(2, e)}


@pytest.mark.parametrize("estimator", [STE, PolynomialSTE, SwishSTE, StochasticSTE])
@pytest.mark.parametrize("rule", WEIGHT_RULES | ACTIVATION_RULES)
def test_every_pair_learns_and_freezes(rule, estimator, blobs):
    role = "weight_quantizer" if rule in WEIGHT_RULES else "output_quantizer"
    made = estimator(0.1) if estimator is StochasticSTE else estimator()
    first = QuantDense(8, 16, **{role: (WEIGHT_RULES | ACTIVATION_RULES)[rule](made)})
    model, start = nn.Sequential(first, QuantDense(16, 3, output_quantizer=None)), first.weight.detach().clone()
    adam = torch.optim.Adam(model.parameters(), 0.03)
    history = qnets.train_model(model, blobs, epochs=12, optimizer=adam, settle=True, device="cpu")
    assert history.train_acc[-1] > 0.9
    assert not torch.equal(first.weight, start)
    x = blobs[0][0]
    torch.testing.assert_close(qnets.freeze(model, x)(x), model(x).detach(), rtol=1e-4, atol=1e-4)


def test_swish_is_finite_far_out():
    assert forward_and_gradient(Sign(SwishSTE()), [1e4, -torch.inf])[1].tolist() == pytest.approx([0, 0])


def test_stochastic_rounding_is_unbiased_and_in_training_only():
    quantizer, x = Sign(StochasticSTE()), torch.full((20000,), 0.4)
    y, gradient = forward_and_gradient(quantizer, x)
    assert y.mean() == pytest.approx(0.4, abs=0.03)
    assert (gradient == 1).all()
    assert (quantizer.eval()(x) == 1).all()


def test_a_width_can_change_and_must_be_positive():
    quantizer = Sign()
    quantizer.estimator.width = 0.5
    assert forward_and_gradient(quantizer, [0.4, 0.6])[1].tolist() == [1, 0]
    assert Sign().estimator.width == 2
    with pytest.raises(ValueError, match="positive"):
        quantizer.estimator.width = 0


@pytest.mark.parametrize(
    "quantizer", [Sign(), Sign(PolynomialSTE()), Heaviside(0.3), Binarize(0.3), Ternary(0.05, 1.0)]
)
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.movedim(-1, 1), lambda x: x[:, ::2]])
def test_the_one_pass_kernel_is_the_plain_rule(quantizer, layout):
    planted = torch.tensor([0, -0.0, 0.05, -0.05, 0.3, -0.3, 1, -1, 2, -2, torch.inf, 5])
    x = torch.randn(7, 51, 21, 19)
    x = layout(x.where(torch.rand_like(x) < 0.7, planted[torch.randint(12, x.shape)])).requires_grad_()
    upstream = torch.randn(x.shape)
    y = quantizer(x)
    with plain_torch():
        expected = quantizer(x)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(out, x, upstream)[0] for out in (y, expected)))


def test_a_subclass_is_not_run_by_its_parents_kernel():
    class Reversed(Sign):
        def quantize(self, x):
            return -super().quantize(x)

    assert (Reversed()(torch.ones(2**17)) == -1).all()


@pytest.mark.parametrize(
    "make", [lambda: Ternary(STE()), lambda: Ternary(-1), lambda: Sign(STE), lambda: DoReFa(9), lambda: Scaled(Sign)]
)
def test_bad_arguments_are_named(make):
    with pytest.raises((TypeError, ValueError), match="got"):
        make()
