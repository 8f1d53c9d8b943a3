"""`packed(x)` on CUDA tensors. Each test runs on the CPU with a stand-in for `torch.cuda`, and on a card."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gpu_cases
import pytest
import torch
from fake_cuda import FakeCuda, OnFakeGpu
from random_networks import random_network

import qnets
from qnets.backends.cuda import plan, replay, runner
from qnets.backends.cuda.operations import operation
from qnets.graph import Node, Value
from qnets.graph.nodes import ACTIVATIONS

CASES = gpu_cases.cases(12)


@pytest.fixture(
    params=["stand-in", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "torch"))], name="gpu"
)
def gpu_fixture(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        assert runner.has_kernels(torch.device("cuda", 0)) or torch.cuda.get_device_capability() < (8, 0)
    else:
        monkeypatch.setattr(runner, "has_kernels", lambda device: False)
    if request.param != "stand-in":
        return SimpleNamespace(cuda=torch.cuda, send=torch.Tensor.cuda)
    cuda = FakeCuda()
    for module in (replay, runner):
        monkeypatch.setattr(module, "cuda", cuda)
    monkeypatch.setattr(replay, "_lanes", {})
    return SimpleNamespace(cuda=cuda, send=lambda x: x.as_subclass(OnFakeGpu))


@pytest.fixture(scope="module")
def network():
    """A graph, a batch, and the CPU's outputs, which differ from row to row."""
    graph = gpu_cases.residual(channels=8, size=3)[0]
    x = torch.randn(50, *graph.input_shape)
    return graph, x, qnets.PackedModel(graph)(x)


def run(packed, x):
    """Fails if the call was left to the CPU."""
    y = packed(x)
    assert (y.device, y.dtype, y.requires_grad) == (x.device, torch.float32, False)
    assert "_runner" not in vars(packed)
    return y


def graphs_of(packed, x):
    return packed._gpu_runner(x.device).replays.captured


@pytest.mark.parametrize("name", CASES)
def test_graphs_match_the_reference(gpu, name):
    graph, x, is_exact = CASES[name]()
    gpu_cases.check(run(qnets.PackedModel(graph), gpu.send(x)), graph, x, is_exact)


def test_few_graphs_in_one_pool_serve_every_batch_and_overwrite_no_result(gpu, network, monkeypatch):
    graph, x, expected = network
    monkeypatch.setattr(plan, "MOST_ROWS", 13)
    packed, x = qnets.PackedModel(graph), gpu.send(x)
    results = [run(packed, x[start:]) for start in range(len(x) + 1)]
    assert all(torch.equal(y.cpu(), expected[start:]) for start, y in enumerate(results))
    assert sorted(size for size, _ in graphs_of(packed, x)) == [1, 2, 3, 4, 6, 8, 12]
    assert len({captured.graph.pool() for captured in graphs_of(packed, x).values()}) == 1


def test_threads_on_their_own_streams(gpu, network):
    graph, x, expected = network
    models, x = [qnets.PackedModel(graph) for _ in range(2)], gpu.send(x)
    gpu.cuda.synchronize()

    def call(start):
        with gpu.cuda.stream(gpu.cuda.Stream()):
            return run(models[start % 2], x[start:]).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected[start:]) for start, y in enumerate(pool.map(call, range(40))))


def test_the_callers_modes_change_nothing(gpu):
    graph, x, _ = CASES["wide weights"]()
    packed, given = qnets.PackedModel(graph), gpu.send(x)
    with torch.inference_mode(), torch.autocast(given.device.type, torch.bfloat16), torch.device("meta"):
        first = run(packed, given)
    for y in first, run(packed, gpu.send(x.double())), run(packed, gpu.send(x.clone().requires_grad_())):
        gpu_cases.check(y, graph, x, is_exact=True)


def test_float_layers_are_captured_in_full_float32(gpu):
    graph, x, _ = CASES["floats"]()
    packed, given, found = qnets.PackedModel(graph), gpu.send(x), set()
    steps = packed._gpu_runner(given.device).plan.steps
    steps.insert(0, plan.Step(lambda: found.add(torch.get_float32_matmul_precision()) or [], [], [], 0))
    torch.set_float32_matmul_precision("medium")
    try:
        gpu_cases.check(run(packed, given), graph, x, is_exact=False)
        assert (found, torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("residual", lambda x: x[0], r"x\[None\]"),
        ("residual", lambda x: x.to(torch.uint8), "255"),
        ("residual", lambda x: x.index_fill(0, torch.tensor(2), torch.nan), "NaN.*row 2"),
        ("residual", lambda x: x - torch.inf, "infinity"),
        ("missing", lambda x: x - torch.inf, "only NaN"),
        ("few pixels", lambda x: x / 256, "8-bit pixels"),
        ("few pixels", lambda x: (x + 1.0) / 255 * 2, "8-bit pixels"),
        ("few pixels", lambda x: x * torch.nan, "8-bit pixels"),
        ("few pixels", lambda x: x.long(), "8-bit pixels"),
    ],
)
def test_wrong_input_is_named_as_on_the_cpu(gpu, name, spoil, message):
    graph, x, _ = CASES[name]()
    with pytest.raises((TypeError, ValueError), match=message):
        qnets.PackedModel(graph)(gpu.send(spoil(x)))


def test_a_refused_row_does_not_linger_in_a_graphs_spare_rows(gpu, network):
    graph, x, expected = network
    device_runner = runner.Runner(graph, gpu.send(x).device)
    assert device_runner(gpu.send(x[:8].index_fill(0, torch.tensor(7), torch.nan))) is None
    assert torch.equal(device_runner(gpu.send(x[:7])).cpu(), expected[:7])


def test_pixels_may_come_as_floats(gpu):
    graph, x, _ = CASES["many pixels"]()
    gpu_cases.check(run(qnets.PackedModel(graph), gpu.send(x / 255)), graph, x, is_exact=True)


def test_within_the_callers_own_graph(gpu, network):
    graph, x, expected = network
    packed, static, own = qnets.PackedModel(graph), gpu.send(x[:4].clone()), gpu.cuda.CUDAGraph()
    run(packed, static)
    with gpu.cuda.graph(own):
        y = packed(static)
    static.copy_(x[4:8])
    static[3] = torch.nan
    own.replay()
    assert torch.equal(y[:3].cpu(), expected[4:7])
    assert y[3].isnan().all()


def test_a_used_model_pickles_and_frees_its_graphs(gpu, network):
    graph, x, expected = network
    packed, x = qnets.PackedModel(graph), gpu.send(x)
    run(packed, x)
    assert gc.isenabled()
    replays = weakref.ref(packed._gpu_runner(x.device).replays)
    packed = pickle.loads(pickle.dumps(packed))
    assert replays() is None
    assert torch.equal(run(packed, x).cpu(), expected)


def test_pieces_keep_every_tensor_small():
    graph = qnets.freeze(qnets.models.mnist_cnn(), torch.rand(2, 1, 28, 28)).graph
    patches = 11 * 11 * 9 * 64 * 4  # the second convolution's, in bytes
    assert plan.Plan(graph, torch.device("cpu")).most_rows == plan.MOST_BYTES // patches


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_every_activation_is_a_torch_operation(kind):
    parameters = torch.rand(ACTIVATIONS[kind], 5).add(0.1).sort(0).values.numpy()
    graph = qnets.graph.Graph((5, 3), (qnets.graph.Activation(inputs=(0,), kind=kind, parameters=parameters),))
    x = torch.randn(4, 5, 3)
    gpu_cases.check(plan.Plan(graph, x.device)(x.movedim(1, -1)), graph, x, is_exact=False)


def test_an_unknown_node_is_refused():
    with pytest.raises(TypeError, match="cannot run a Node"):
        operation(Node(), Value((1,)), torch.device("cpu"))


def test_a_triton_that_fails_leaves_the_work_to_torch(monkeypatch):
    pytest.importorskip("triton")

    def fail(graph, device):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(runner, "_fused_plan", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.warns(UserWarning, match="through torch.*no C compiler"):
        assert not runner.has_kernels.__wrapped__(torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64, 1024, 20_000])
def test_every_tile_gives_the_cpus_bits(rows):
    model, example = random_network(0, dims=2)
    wide = gpu_cases.residual(256, 4, pad_value=1.0), gpu_cases.levels_into_a_product(range(0, 256, 17), channels=128)
    for graph in qnets.freeze(model, example).graph, *(case[0] for case in wide):
        x = torch.randn(rows, *graph.input_shape)
        assert torch.equal(run(qnets.PackedModel(graph), x.cuda()).cpu(), qnets.PackedModel(graph)(x))


@pytest.mark.gpu
def test_binarynet_on_pixels_is_exact_and_never_waits_and_its_memory_is_bounded():
    x = gpu_cases.pixels(1024, 3, 32, 32)
    graph = qnets.freeze(qnets.models.binarynet(), x).graph
    packed, many = qnets.PackedModel(graph), x.cuda().repeat(24, 1, 1, 1)  # over 2³¹ signs after the first layer
    before = torch.cuda.memory_reserved()
    run(packed, many)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = run(packed, many)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(y.cpu(), qnets.PackedModel(graph)(x).repeat(24, 1))
    assert torch.cuda.memory_reserved() - before < 2**30


@pytest.mark.gpu
def test_each_device_runs_its_own_tensors(network):
    graph, x, expected = network
    packed = qnets.PackedModel(graph)
    for index in reversed(range(torch.cuda.device_count())):
        assert torch.equal(run(packed, x.cuda(index)).cpu(), expected)


@pytest.mark.gpu
def test_compare_measures_on_the_device_that_trained(tiny, blobs):
    comparison = qnets.compare({"binary": tiny}, blobs, blobs, epochs=2)
    assert "GPU inference" in str(comparison)
    assert "_runner" not in vars(comparison["binary"].packed)
