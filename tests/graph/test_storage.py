import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from random_networks import float_network, random_network
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import qnets
from qnets.graph import reference, storage

HERE = Path(__file__).parent


def saved(model, x, path):
    qnets.freeze(model, x).save(path)
    return path


def rewrite(path, change, version=storage.VERSION):
    """Alters a file as a program might, with a checksum that matches."""
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["graph"])
    tensors = load_file(path)
    change(header, tensors)
    text = json.dumps(header)
    save_file(tensors, path, {"qnet_version": version, "graph": text, "sha256": storage._digest(text, tensors)})


@pytest.mark.parametrize("network", [float_network, random_network])
@pytest.mark.parametrize("seed", range(3))
def test_a_round_trip(network, seed, tmp_path):
    model, x = network(seed)
    assert torch.equal(qnets.load(saved(model, x, tmp_path / "net.qnet"))(x), qnets.freeze(model, x)(x))


@pytest.mark.parametrize(("quantizer", "size"), [(qnets.Sign(), 131_072), (qnets.Ternary(), 262_144)])
def test_weights_take_their_bits(quantizer, size, tmp_path):
    layer = qnets.QuantDense(1024, 1024, weight_quantizer=quantizer, batchnorm=False, output_quantizer=None)
    assert (
        sum(array.nbytes for array in load_file(saved(layer, torch.ones(1, 1024), tmp_path / "net.qnet")).values())
        == size
    )


def test_binarynet_fits_in_1330_kb(tmp_path):
    assert saved(qnets.models.binarynet(), torch.rand(1, 3, 32, 32), tmp_path / "net.qnet").stat().st_size <= 1_330_000


def test_a_file_of_format_1_opens_whole():
    packed = qnets.load(HERE / "format-1.qnet")
    assert {type(node).__name__ for node in packed.graph.nodes} == set(storage.NODES) - {
        "Constant",
        "Remap",
        "Rounding",
    }
    assert packed.graph.classes == ("cat", "dog", "émeu")
    np.testing.assert_allclose(
        packed(np.sin(np.arange(3 * 64.0)).reshape(1, 3, 8, 8)), [[-0.3410599, 0.5170616, -0.1910952]], atol=1e-5
    )


def test_a_file_of_format_2_opens_whole():
    packed = qnets.load(HERE / "format-2.qnet")
    graph = packed.graph
    assert {type(node).__name__ for node in graph.nodes} >= set(storage.NODES) - {"Affine", "Conv", "Pool"}
    new = {"Activation divide", "Activation hardswish", "Activation hardsigmoid", "Join multiply", "Join divide"}
    assert {node.operation for node in graph.nodes} >= new
    assert (graph.features, graph.example_range) == (tuple("abcdefgh"), (-0.5, 1.5))
    outputs = packed(np.float32([[1, 0.7, 0, 0]]), np.float32([[[-3, 1], [2, 4]]]))
    # The levels are 0, 1/3, 2/3 and 1, and the weights (1, 1, 0, −1) and (1, −1, 1, 1).
    assert np.array_equal(outputs["sums"], np.float32([[5, 1]]) / np.float32(3))
    # pad(hardswish(y).T, 0.5) · hardsigmoid(y[:, :1]) / (1, 2, 4), and DoReFa(5) of that
    assert np.array_equal(outputs["gated"], np.float32([[[0, 0, 0], [13, 9, 26]]]) / np.float32(31))


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    content, path = (HERE / "format-1.qnet").read_bytes(), tmp_path / "net.qnet"
    x = np.ones((1, 3, 8, 8))
    expected = qnets.load(HERE / "format-1.qnet")(x)
    for at in range(0, len(content), 7):
        path.write_bytes(content[:at])
        with pytest.raises(ValueError, match="cannot load"):
            qnets.load(path)
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            packed = qnets.load(path)
        except ValueError:
            continue
        assert np.array_equal(packed(x), expected)


@pytest.mark.parametrize(
    ("change", "version", "message"),
    [
        (lambda header, tensors: None, "3", "upgrade"),
        (lambda header, tensors: header.update(input_shape=[3, 10**5, 10**5]), "1", "limit"),
        (lambda header, tensors: header["nodes"][1].update(inputs=[9]), "1", "before it"),
        (lambda header, tensors: header["nodes"][0].update(node="eval"), "1", "malformed"),
    ],
)
def test_newer_larger_and_malformed_files_are_named(change, version, message, tmp_path):
    (path := tmp_path / "net.qnet").write_bytes((HERE / "format-1.qnet").read_bytes())
    rewrite(path, change, version)
    with pytest.raises(ValueError, match=message):
        qnets.load(path)


def slots(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from slots(value)


@pytest.mark.parametrize("name", ["format-1.qnet", "format-2.qnet"])
def test_whatever_loads_runs_as_the_reference_does(name, tmp_path):
    pick, path, loaded = random.Random(0).choice, tmp_path / "net.qnet", 0

    def mutate(header, tensors):
        if pick([True, False, False, False]):
            key = pick(sorted(tensors))
            tensors[key] = np.ascontiguousarray(
                pick(
                    [
                        lambda a: a[:-1],
                        lambda a: a.T,
                        lambda a: a.astype(np.int32),
                        lambda a: a * 3,
                        lambda a: a - 1,
                        np.ravel,
                    ]
                )(tensors[key])
            )
        else:
            tree, key = pick(list(slots(header)))
            tree[key] = pick(
                [-1, 0, 1, 1, 2, 2, 3, 4, 9, 2**31, 2**70, 0.5, float("nan"), True, None, "max", [], [1], {}]
            )

    for _ in range(1000):
        path.write_bytes((HERE / name).read_bytes())
        rewrite(path, mutate)
        try:
            packed = qnets.load(path)
        except ValueError:
            continue
        loaded += 1
        x = np.random.default_rng(0).integers(0, 2, (2, *packed.graph.input_shape)).astype(np.float32)
        expected = reference.run(packed.graph, x)[-1]
        found = packed(x.astype(np.uint8) if packed.graph.pixels else x)
        if packed.graph.output_parts:
            found = np.hstack([y.reshape(2, -1) for y in (found.values() if packed.graph.output_names else found)])
        np.testing.assert_allclose(
            found, expected, rtol=1e-4, atol=1e-5 * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
        )
    assert loaded > 30
