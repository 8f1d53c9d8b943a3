"""The .qnet file: safetensors, with the graph as JSON in its metadata. Nothing in it is code."""

import hashlib
import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize

from qnets.files import StrPath, replacing
from qnets.graph.network import MAX_NODES, MAX_TOTAL, Graph
from qnets.graph.nodes import Activation, Affine, Conv, Dense, Node, Pool, Product, Threshold, Window, require
from qnets.graph.rounding import Rounding
from qnets.graph.structure import Constant, Join, Remap, Reshape

VERSION, READABLE = "2", ("1", "2")  # format 2 only adds to format 1
MAX_FILE_BYTES, MAX_JSON_BYTES = 2**31, 2**23
HEADER = [field.name for field in fields(Graph) if field.init and field.name != "nodes"]
NODES = {
    kind.__name__: kind
    for kind in (Activation, Affine, Constant, Conv, Dense, Join, Pool, Remap, Reshape, Rounding, Threshold)
}


def save(graph: Graph, path: StrPath) -> None:
    """Writes a graph. An existing file is replaced only by a whole new one."""
    tensors: dict[str, np.ndarray] = {}
    nodes = [_describe(node, str(index), tensors) for index, node in enumerate(graph.nodes)]
    header = {name: getattr(graph, name) for name in HEADER}
    text = json.dumps(header | {"nodes": nodes}, separators=(",", ":"))
    require(len(text) <= MAX_JSON_BYTES, f"the graph's description is past the limit of {MAX_JSON_BYTES} bytes")
    content = serialize(tensors, {"qnet_version": VERSION, "graph": text, "sha256": _digest(text, tensors)})
    require(len(content) <= MAX_FILE_BYTES, f"the model is past the limit of {MAX_FILE_BYTES} bytes")
    with replacing(path) as file:
        file.write(content)


def load(path: StrPath) -> Graph:
    """Reads a graph and checks all of it. A file that is damaged, altered, newer or too large is a ValueError."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    Path(path).open("rb").close()  # safetensors would call an unreadable file absent
    try:
        require(Path(path).stat().st_size <= MAX_FILE_BYTES, f"it is past the limit of {MAX_FILE_BYTES} bytes")
        with safe_open(str(path), "np") as file:
            metadata = file.metadata() or {}
            version = metadata.get("qnet_version")
            require(version, "it was not written by qnets")
            require(
                version in READABLE, f"it has format {version!r}, and this qnets reads format {VERSION}; upgrade qnets"
            )
            require(len(metadata["graph"]) <= MAX_JSON_BYTES, f"its graph is past the limit of {MAX_JSON_BYTES} bytes")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        require(metadata["sha256"] == _digest(metadata["graph"], tensors), "its checksum does not match: it is damaged")
        header = _with_tuples(json.loads(metadata["graph"]))
        require(len(header["nodes"]) <= MAX_NODES, f"it is past the limit of {MAX_NODES} nodes")
        require(
            sum(8 * bits.shape[-1] for bits in tensors.values() if bits.dtype == np.uint8) <= 2 * MAX_TOTAL,
            "it has too many weights",
        )
        nodes = tuple(_rebuild(entry, str(index), tensors) for index, entry in enumerate(header.pop("nodes")))
        return Graph(nodes=nodes, **header)
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is truncated, or is not a .qnet file ({error})") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else f"its graph is malformed ({error!r})"
        raise ValueError(f"cannot load {path}: {reason}") from error


def _describe(node: Node, prefix: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """The node's JSON. Its arrays go into `tensors`: those of booleans or level indices as planes of bits."""
    entry: dict[str, Any] = {"node": type(node).__name__, "arrays": {}}
    for name, value in node.stored.items():
        if not isinstance(value, np.ndarray):
            entry[name] = asdict(value) if isinstance(value, Window) else value
            continue
        entry["arrays"][name] = value.shape
        if value.dtype in (bool, np.uint8):
            planes = node.weight_bits if isinstance(node, Product) else 1
            flat = value.view(np.uint8).ravel()
            value = np.stack([np.packbits(flat & (1 << plane), bitorder="little") for plane in range(planes)])
        tensors[f"{prefix}.{name}"] = np.ascontiguousarray(value)
    return entry


def _rebuild(entry: dict[str, Any], prefix: str, tensors: dict[str, np.ndarray]) -> Node:
    kind = NODES[entry.pop("node")]
    for name, shape in entry.pop("arrays").items():
        array: Any = tensors[f"{prefix}.{name}"]
        require(
            len(shape) <= 5 and all(type(n) is int and 0 <= n <= MAX_TOTAL for n in shape), f"{name} has no valid shape"
        )
        if array.dtype == np.uint8:
            count = math.prod(shape)
            require(
                1 <= len(array) <= 8 and array.shape[1:] == (-(-count // 8),), f"{name} has the wrong number of bits"
            )
            array = sum(
                np.unpackbits(bits, count=count, bitorder="little") << plane for plane, bits in enumerate(array)
            )
        entry[name] = np.reshape(array, shape).astype(bool if name == "falling" else array.dtype, copy=False)
    if "window" in entry:
        entry["window"] = Window(**entry["window"])
    return kind(**entry)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _digest(text: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
