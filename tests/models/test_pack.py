import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import packed_cases
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import qnets
from qnets import AbsMax, AbsMean, DoReFa, DoReFaWeights, QuantConv, QuantDense, Scaled, Sign, Ternary
from qnets.backends.cpu import packed_products
from qnets.ops import packed as packed_ops

BARE = {"output_quantizer": None, "batchnorm": False}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Uneven(qnets.Quantizer):
    levels = (-0.7, 0.0, 0.123456)

    def quantize(self, x):
        return torch.zeros_like(x).masked_fill(x < -0.05, -0.7).masked_fill(x > 0.05, 0.123456)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(16, 12, 2, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


class Doubled(nn.ConvTranspose2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Tied(nn.Module):
    """With a buffer that no state dict holds, and a layer whose weight it reads."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 16), nn.Linear(16, 30)
        self.first, self.read = nn.Linear(16, 16), nn.Linear(16, 16)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(16) / 16, persistent=False)

    def forward(self, tokens):
        x = self.first(self.embedding(tokens) + self.positions)
        return self.head(self.read(x) + x @ self.read.weight.T)


def converted(model, include="*", inputs=AbsMax):
    with warnings.catch_warnings(action="ignore"):  # about inputs that stay float
        return qnets.quantize(model, weight_quantizer=AbsMean(), input_quantizer=inputs(), include=include)


def assert_same(packed, model, x, **tolerance):
    with torch.no_grad():
        torch.testing.assert_close(packed(x), model.eval()(x), **(tolerance or {"atol": 1e-4, "rtol": 1e-5}))


def size_of(model):
    saved = io.BytesIO()
    torch.save(model, saved)
    return saved.tell()


@pytest.fixture
def no_unpacking(monkeypatch):
    return lambda: monkeypatch.delattr(packed_ops, "unpack_codes")


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_the_layout_is_that_of_the_kernels(bits):
    codes = torch.randint(2**bits, (21, 45), dtype=torch.uint8)
    packed = packed_ops.pack_codes(codes, bits)
    assert torch.equal(packed_ops.unpack_codes(packed, packed_ops.coding_of(21, 45, range(2**bits))), codes)
    assert bits == 8 or np.array_equal(packed, packed_products.pack_codes(codes.numpy(), bits))


@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_products(device):
    for case in packed_cases.CASES:
        packed_cases.check(packed_ops.multiply, case, device)


@pytest.mark.parametrize("inputs", [None, AbsMax(), AbsMax(4), Sign(), DoReFa(3)], ids=repr)
@pytest.mark.parametrize(
    "weights", [Ternary(), Scaled(Sign(), learned=True), AbsMean(), DoReFaWeights(4), AbsMax(), Uneven()], ids=repr
)
def test_any_quantizers(weights, inputs):
    options = {"weight_quantizer": weights, "input_quantizer": inputs, "bias": True, "output_quantizer": None}
    dense = QuantDense(45, 19, nn.ReLU(), **options)
    conv = QuantConv(4, 6, 3, padding=1, groups=2, pool=2, **options)
    for layer, x in [(dense, torch.randn(2, 3, 45)), (conv, torch.randn(2, 4, 6, 6))]:
        nn.init.normal_(layer.bias)
        layer(x)
        assert_same(qnets.pack(layer), layer, x)


@pytest.mark.parametrize("inputs", [None, DoReFa(4)])
def test_a_tie_stays_a_tie(inputs, no_unpacking):
    layer, x = QuantDense(64, 500, batchnorm=False, input_quantizer=inputs), torch.randint(3, (200, 64)) * 51 / 255
    packed = qnets.pack(layer)
    no_unpacking()
    assert_same(packed, layer, x, atol=0, rtol=0)


def test_a_trained_network_and_its_frozen_form(trained_cnn, digits):
    x, packed = next(iter(digits[1]))[0], qnets.pack(trained_cnn)
    assert_same(packed.to(memory_format=torch.channels_last), trained_cnn, x)
    assert np.array_equal(qnets.freeze(packed, x)(x), qnets.freeze(trained_cnn, x)(x))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), (2, 5, 16)),
        (Recurrent, (5, 2, 16)),
        (lambda: nn.GRUCell(16, 8), (3, 16)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 5, 5)),
        (lambda: Doubled(4, 6, 3, 2, groups=2), (2, 4, 5, 5)),
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 9)),
    ],
)
def test_converted_layers_pack_copy_and_load(build, shape):
    model, x = converted(build()), torch.randn(shape)
    packed = qnets.pack(model)
    assert_same(packed, model, x)
    assert all(parameter.ndim == 1 for parameter in packed.parameters())
    saved = io.BytesIO()
    torch.save(packed, saved)
    saved.seek(0)
    with torch.device("meta"):
        blank = qnets.pack(converted(build()))
    blank.load_state_dict(packed.state_dict(), assign=True)
    for other in (torch.load(saved, weights_only=False), copy.deepcopy(packed), qnets.pack(packed), blank.to("cpu")):
        assert_same(other, model, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_what_computes_a_weight_is_gone_and_the_original_is_unharmed(change, in_place):
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    layer = change((Own if in_place else nn.Linear)(32, 16))
    model, x = qnets.quantize(layer, input_quantizer=None, include="*"), torch.randn(3, 32)
    with torch.no_grad():  # as an optimizer's last step would, after which nothing has computed the weight
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    packed = qnets.pack(model)
    assert_same(packed, model, x)
    packed.load_state_dict(state := packed.state_dict())
    held = {f"weight_quantizer.{name}" for name in ("header", "codes", "scale")}
    assert state.keys() - {"float_type"} == {"weight", "bias", *held}


def test_it_holds_a_fifteenth_and_no_latent_weights():
    gated = QuantDense(1024, 512, weight_quantizer=AbsMean(), weight_sparsifier=qnets.L0Gate(), **BARE)
    nn.init.normal_(gated.weight_sparsifier.log_alpha)
    packed = qnets.pack(gated)
    assert_same(packed, gated, torch.randn(2, 1024))
    assert size_of(packed) < 4 * 1024 * 512 / 15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inputs", [AbsMax, qnets.Identity])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_it_moves(dtype, inputs, device):
    model, x = converted(nn.Linear(70, 20), inputs=inputs), torch.randn(3, 70).to(dtype)
    y = qnets.pack(model).to(device, dtype)(x.to(device))
    assert y.dtype == dtype
    noise = max(1e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(y.cpu().float(), model(x.float()), atol=noise, rtol=noise)


def test_autocast_empty_batches_and_an_inputs_gradient():
    model, x = converted(nn.Linear(70, 20)), torch.randn(3, 70, requires_grad=True)
    packed = qnets.pack(model)
    with torch.autocast("cpu"):
        assert_same(packed, model, x, atol=0.03, rtol=0.03)
    assert packed(torch.empty(0, 70)).shape == (0, 20)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (packed, model)))


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_as_one_graph_that_never_unpacks(device, no_unpacking):
    model = converted(nn.Sequential(nn.Linear(32, 24), nn.GELU(), nn.Linear(24, 8))).to(device)
    compiled = torch.compile(qnets.pack(model), fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    no_unpacking()
    for rows in (2, 5):
        assert_same(compiled, model, torch.randn(rows, 3, 32, device=device), atol=0.01, rtol=0)


def test_a_file_loads_with_no_float_weights_and_keeps_ties(tmp_path):
    model, tokens = converted(Tied(), ["first", "read"]), torch.randint(30, (2, 7))
    safetensors.torch.save_model(qnets.pack(model), tmp_path / "model.safetensors")
    with qnets.models.meta_parameters():
        floats = Tied()
    assert all(parameter.is_meta for parameter in floats.parameters())
    loaded = qnets.pack(converted(floats, ["first", "read"]))
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    assert loaded.head.weight is loaded.embedding.weight
    assert_same(loaded, model, tokens)
    other = qnets.pack(converted(Tied(), ["first", "read"]))
    safetensors.torch.load_model(other, tmp_path / "model.safetensors")
    assert_same(other, model, tokens)


def test_an_embedding_that_a_packed_head_shared_is_narrow_again():
    model = converted(Tied().bfloat16(), "head")
    packed = qnets.pack(model)
    assert {parameter.dtype for parameter in packed.embedding.parameters()} == {torch.bfloat16}
    assert_same(packed, model, torch.randint(30, (2, 7)), atol=0.1, rtol=0.03)


def test_a_recurrent_layer_keeps_no_floats_after_a_call():
    packed = qnets.pack(converted(Recurrent()))
    size = size_of(packed)
    packed(torch.randn(5, 2, 16))
    assert size_of(packed) < size + 100
    assert size < size_of(Recurrent())


def test_a_call_that_ends_in_another_thread_leaves_a_recurrent_layer_its_weights():
    class Interrupted(nn.LSTM):
        def check_forward_args(self, x, *others):
            if len(x) > 1:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(self, x[:1]).result()
            super().check_forward_args(x, *others)

    model, x = converted(Interrupted(16, 8)), torch.randn(5, 2, 16)
    assert torch.equal(qnets.pack(model)(x)[0], model(x)[0])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("weights", [Sign(), DoReFaWeights(3)], ids=repr)
def test_a_pruned_model_loads_into_a_new_one(weights, assign):
    model, new = (QuantDense(40, 20, weight_quantizer=weights, **BARE) for _ in range(2))
    prune.l1_unstructured(model, "weight", 0.5)
    loaded = qnets.pack(new.to("meta" if assign else "cpu"))
    loaded.load_state_dict(qnets.pack(model).state_dict(), assign=assign)
    assert_same(loaded, model, torch.randn(3, 40))
    assert_same(loaded.double(), model.double(), torch.randn(3, 40).double())


def test_an_input_that_is_negated_lazily():
    model = converted(nn.Linear(70, 20))
    assert_same(qnets.pack(model), model, torch.randn(3, 70, dtype=torch.complex64).conj().imag)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"qnets\.quantize"):
        qnets.pack(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"layer '0'.*NaN"):
        qnets.pack(nn.Sequential(QuantDense(2, 2, init=lambda weight: weight.fill_(torch.nan))))
    with pytest.raises(RuntimeError, match="size mismatch"):
        qnets.pack(QuantDense(15, 2)).load_state_dict(qnets.pack(QuantDense(16, 2)).state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        qnets.pack(QuantConv(4, 4, (1, 3))).load_state_dict(qnets.pack(QuantConv(4, 4, (3, 1))).state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*codes"):
        converted(nn.Linear(4, 4)).load_state_dict(qnets.pack(converted(nn.Linear(4, 4))).state_dict())
    with pytest.raises(ValueError, match="rows of 4"):
        qnets.pack(QuantDense(4, 2))(torch.ones(1, 5))
