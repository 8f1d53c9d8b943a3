"""What the CPU adds to the fusion: which values stay as planes of bits."""

from qnets import fusion
from qnets.backends.cpu.inference.choice import is_depthwise, kernel_for
from qnets.backends.cpu.kernels.steps import MAX_POOLED
from qnets.fusion import Chain, tail_of
from qnets.graph import Activation, Conv, Graph, Product, Reshape, Threshold

__all__ = ["Chain", "Fusion", "tail_of"]


ON_VECTORS = ("sigmoid", "silu", "hardsigmoid", "hardswish")  # activations that can follow a tail in its step


def steps_of(node: Product) -> int:
    """One for each group, unless it is depthwise."""
    return 1 if is_depthwise(node) else getattr(node, "groups", 1)


class Fusion(fusion.Fusion):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, MAX_POOLED)

    def read_by(self, node: Product) -> int:
        """The value that a product reads. A dense layer reads through a flatten, unless that would waste most bits."""
        source = self.before_reshapes(node.inputs[0])
        through = source and not isinstance(node, Conv) and self.graph.values[source].channels >= 8
        return source if through else node.inputs[0]

    def takes_bits(self, node: Product) -> bool:
        return kernel_for(self.graph, node) == "bits"

    def threshold_after(self, number: int) -> int | None:
        """The threshold that alone reads these sums, if all that read it in turn want its bits whole."""
        packed, node = self._only_reader(number)
        return (
            packed if isinstance(node, Threshold) and node.repeat == 1 and self._only_as_bits(packed, packed) else None
        )

    def activation_after(self, number: int) -> int | None:
        reader, node = self._only_reader(number)
        return reader if isinstance(node, Activation) and node.kind in ON_VECTORS else None

    def _only_as_bits(self, number: int, packed: int) -> bool:
        def wants_bits(reader: int) -> bool:
            node = self.maker(reader)
            if isinstance(node, Reshape) and number == packed:
                return self._only_as_bits(reader, packed)
            if not isinstance(node, Product) or steps_of(node) > 1:
                return False
            return self.takes_bits(node) and self.read_by(node) == packed

        return bool(self.readers[number]) and all(map(wants_bits, self.readers[number]))
