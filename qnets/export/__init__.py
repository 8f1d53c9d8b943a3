"""Writing a packed model for other runtimes and for hardware. Each exporter reads only the frozen graph."""

import importlib.util

from qnets.checks import whole_number
from qnets.engine import PackedModel
from qnets.export.c import to_c
from qnets.export.common import ExportError, graph_of
from qnets.export.rules import Rules, to_rules
from qnets.files import StrPath

__all__ = ["ExportError", "Rules", "to_c", "to_onnx", "to_qonnx", "to_rules"]


def to_onnx(packed: PackedModel, path: StrPath) -> None:
    """Writes standard ONNX for any batch size. Quantized weights take one byte each."""
    _require_onnx()
    from qnets.export.onnx_writer import OnnxWriter

    OnnxWriter(graph_of(packed), "batch").save(path)


def to_qonnx(packed: PackedModel, path: StrPath, *, batch_size: int = 1) -> None:
    """Writes QONNX, which FINN and hls4ml read. They need a fixed batch size, and take pixels as floats."""
    _require_onnx()
    from qnets.export.qonnx_writer import QonnxWriter

    QonnxWriter(graph_of(packed), whole_number("batch_size", batch_size)).save(path)


def _require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError('this export needs the "onnx" extra: in the qnets folder, run pip install ".[onnx]"')
