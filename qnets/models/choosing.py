"""Which layers `quantize` was asked to convert."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.parameter import is_lazy

from qnets.layers.in_place import Layout
from qnets.models.kinds import layout_of, tensors_behind
from qnets.quantizers.clipping import Clipped

Patterns = str | Sequence[str]
NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def chosen(model: nn.Module, include: Patterns | None, exclude: Patterns) -> tuple[dict[str, Layout], list[str]]:
    """The layers to convert, and the matrices that were asked for too but are no known layer's weight, by name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layouts = {name: layout for name, module in modules.items() if (layout := layout_of(module))}
    matrices = _unknown_matrices(model)
    names = [*layouts, *matrices]
    asked = {*list(layouts)[1:-1], *matrices} if include is None else _matching(names, include)
    asked -= _matching(names, exclude)
    if asked.isdisjoint(layouts):
        raise ValueError(
            f"no layer is left to quantize among {list(layouts)}; the first and last stay float unless `include` names "
            f"them{f', and {matrices} are the weights of no layer that it knows' if matrices else ''}"
        )
    layouts = {name: layout for name, layout in layouts.items() if name in asked}
    for name in layouts:
        if getattr(modules[name], "cls_to_become", None) or any(map(is_lazy, modules[name].parameters())):
            raise ValueError(f"layer {name!r} is lazy; run the model on a batch before `quantize`")
    return layouts, [name for name in matrices if name in asked]


def _unknown_matrices(module: nn.Module, prefix: str = "") -> list[str]:
    if isinstance(module, (Clipped, *NO_PRODUCTS)):
        return []
    weights = layout.weights if (layout := layout_of(module)) else ()
    known = {tensor for name in weights for tensor in tensors_behind(module, name)}
    own = {name: p for name, p in module.named_parameters(recurse=False) if p not in known and not is_lazy(p)}
    matrices = [prefix + name for name, parameter in own.items() if sum(size > 1 for size in parameter.shape) > 1]
    for name, child in module.named_children():
        if not (weights and name == "parametrizations"):
            matrices += _unknown_matrices(child, f"{prefix}{name}.")
    return matrices


def _matching(names: list[str], patterns: Patterns) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"layers are chosen by name, such as {str(pattern)!r}, got {pattern!r}")
        if not (matches := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise ValueError(f"{pattern!r} matches none of the layers with weights to quantize, which are {names}")
        found |= matches
    return found
