"""The kinds of float layer that `quantize` knows, and which of them a `QuantLayer` can stand in for."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from qnets.layers import QuantConv, QuantConvTranspose, QuantDense, QuantLayer
from qnets.layers.in_place import Layout, QuantizedInPlace
from qnets.ops.choice import has_stock
from qnets.quantizers import Quantizer
from qnets.torch_internals import Convolution

STOCK = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
HARMLESS = {"__init__", "__repr__", "reset_parameters", "extra_repr"}  # a subclass's methods that nothing will miss
ENDINGS = ("", "_orig", "_mask", "_g", "_v", "_u")  # of a weight's name, and those that pruning and norms add


def layout_of(layer: Any) -> Layout | None:
    """A float layer's weights and inputs, or None for any other module."""
    match layer:
        case QuantizedInPlace():
            return None
        case nn.Linear():
            return Layout(("weight",), (layer.in_features,))
        case Convolution():
            return Layout(("weight",), (layer.in_channels,), len(layer.kernel_size), layer.transposed * layer.groups)
        case nn.MultiheadAttention():
            apart = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
            weights = apart if layer.in_proj_weight is None else ("in_proj_weight",)
            is_stock = has_stock(layer, nn.MultiheadAttention, "forward")  # another may take other arguments
            return Layout(weights, (layer.embed_dim, layer.kdim, layer.vdim) if is_stock else ())
        case nn.RNNBase():
            directions = ("", "_reverse")[: 1 + layer.bidirectional]
            ends = [f"l{depth}{direction}" for depth in range(layer.num_layers) for direction in directions]
            parts = ("ih", "hh", "hr") if layer.proj_size else ("ih", "hh")
            return Layout(tuple(f"weight_{part}_{end}" for end in ends for part in parts), (layer.input_size,))
        case nn.RNNCellBase():
            return Layout(("weight_ih", "weight_hh"), (layer.input_size,))
        case nn.Bilinear():
            return Layout(("weight",), (layer.in1_features, layer.in2_features))
    if hasattr(layer, "nf") and any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__):  # transformers'
        return Layout(("weight",), (len(layer.weight),), transposed_groups=1)
    return None


def tensors_behind(module: nn.Module, weight: str) -> list[Tensor]:
    """All that makes up a module's weight of this name, with any mask, norm or parametrization's own tensors."""
    names = {weight + ending for ending in ENDINGS}
    members = [*module.named_parameters(), *module.named_buffers(), *vars(module).items()]
    return [tensor for name, tensor in members if name in names or name.startswith(f"parametrizations.{weight}.")]


def is_replaceable(layer: nn.Module) -> bool:
    """Whether it does what a stock linear layer or convolution does, and offers nothing more."""
    kind = parametrize.type_before_parametrizations(layer)
    if not issubclass(kind, STOCK) or "forward" in vars(layer):
        return False
    stock = next(base for base in kind.__mro__ if base in STOCK)
    added = [member for base in kind.__mro__ if base not in stock.__mro__ for member in vars(base).items()]
    methods = {name for name, value in added if hasattr(value, "__get__")} - {"__dict__", "__weakref__"}
    return methods <= HARMLESS and all(name == "parametrizations" for name, _ in layer.named_children())


def causality(model: nn.Module) -> dict[int, bool | None]:
    """`Normalized`'s `causal`, by spatial axes. A batchnorm learns better, so it stays where it can do no harm.

    That is on images in a model that has such batchnorms already, and in a plain stack of layers for images and rows.
    """
    is_plain = all(map(_is_plain, model.modules()))
    mixes_images = any(isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d) for module in model.modules())
    return {0: None if is_plain else True, 1: True, 2: not (is_plain or mixes_images), 3: not mixes_images}


def _is_plain(module: nn.Module) -> bool:
    """Whether it is torch's own, and neither suggests a sequence nor could make rows of one."""
    package, _, family = type(module).__module__.rpartition(".")
    if package != "torch.nn.modules":
        return False
    match module:
        case nn.MultiheadAttention() | nn.Bilinear() | nn.ModuleList() | nn.ModuleDict():
            return False
        case nn.Flatten():
            return (module.start_dim, module.end_dim) == (1, -1)
        case nn.Conv2d():
            return len(set(module.kernel_size)) == 1
    return family in ("activation", "batchnorm", "container", "dropout", "linear", "pooling")


def replacement(layer: Any, weights: Quantizer, inputs: Quantizer) -> QuantLayer:
    """A `QuantLayer` with this layer's very parameters, so that ties hold, and its hooks and parametrizations."""
    weight = layer.weight.detach()
    options: dict[str, Any] = {"weight_quantizer": weights, "output_quantizer": None, "batchnorm": False}
    options |= {"weight_lims": None, "init": lambda _: weight, "device": weight.device, "dtype": weight.dtype}
    made: QuantLayer
    if isinstance(layer, nn.Linear):
        made = QuantDense(layer.in_features, layer.out_features, **options)
    else:
        options |= {
            option: getattr(layer, option) for option in ("stride", "padding", "dilation", "groups", "padding_mode")
        }
        kind = partial(QuantConvTranspose, output_padding=layer.output_padding) if layer.transposed else QuantConv
        made = kind(layer.in_channels, layer.out_channels, layer.kernel_size, **options)
    made.train(layer.training).input_quantizer = inputs
    del made.weight, made.bias
    for name in getattr(layer, "parametrizations", ()):  # for the class's property: the float layer's list follows
        made.register_buffer(name, weight.new_empty(0))
        parametrize.register_parametrization(made, name, nn.Identity())
    for name, value in vars(layer).items():
        if isinstance(value, dict | set) and name in vars(made):
            vars(made)[name].update(value)
        elif name != "_owned_bounds":
            vars(made).setdefault(name, value)
    return made
