"""C for dense layers and convolutions: the body of a function that fills `y` with the sums at position `p`."""

import math

import numpy as np

from qnets.export.c.memory import Memory, bit_planes, element_type, plane_bytes
from qnets.export.c.text import array, block, lines, loop, number
from qnets.graph import Conv, Product, Value, Window
from qnets.levels import SIGNS, is_signs

TOGETHER = 4  # channels that share each load of the patch


def over_window(window: Window | None, x: Value, y: Value, *body: str) -> str:
    """Runs `body` for each tap `t` of the window at `p`, with `q` the position read, or −1 in the padding."""
    if window is None:
        return lines("const int32_t t = 0, q = 0;", "(void)t;", *body)
    coordinates, inside, position = [], [], "0"
    for axis, length in enumerate(x.shape[1:]):
        output = f"p / {math.prod(y.shape[axis + 2 :])} % {y.shape[axis + 1]}"
        tap = f"t / {math.prod(window.kernel[axis + 1 :])} % {window.kernel[axis]}"
        start = f"{output} * {window.stride[axis]} - {window.before[axis]}"
        coordinates.append(f"const int32_t i{axis} = {start} + {tap} * {window.dilation[axis]};")
        inside.append(f"i{axis} >= 0 && i{axis} < {length}")
        position = f"({position}) * {length} + i{axis}" if axis else "i0"
    guarded = f"{' && '.join(inside)} ? {position} : -1" if window.is_padded else position
    return loop("t", math.prod(window.kernel), *coordinates, f"const int32_t q = {guarded};", *body)


def product(node: Product, x: Value, y: Value, memory: Memory) -> str:
    window, groups, pad = (node.window, node.groups, node.pad_value) if isinstance(node, Conv) else (None, 1, 0)
    if groups == 1 and is_signs(x.levels) and is_signs(node.levels) and pad in SIGNS:
        return _on_bits(node, window, pad, x, y, memory)
    return _on_numbers(node, window, groups, pad, x, y, memory)


def _on_bits(node: Product, window: Window | None, pad: float, x: Value, y: Value, memory: Memory) -> str:
    """Σ = popcount(live) − 2·popcount((x ^ w) & live), where `live` marks the pairs in which neither is zero."""
    by_tap = node.weight_values.reshape(y.channels, x.channels, -1).transpose(0, 2, 1)
    size = plane_bytes(x)
    depth = -(-by_tap.shape[1] * size // 8) * 8

    def packed(bits: np.ndarray) -> np.ndarray:
        rows = np.packbits(bits, axis=2, bitorder="little").reshape(y.channels, -1)
        return np.pad(rows, [(0, 0), (0, depth - rows.shape[1])])

    has_zeros, together = 0 in node.levels, math.gcd(y.channels, TOGETHER)
    row = f"{memory.address(node.inputs[0])} + q * {bit_planes(x) * size}"
    all_live = f"memset(live + t * {size}, 255, {size}); live[t * {size} + {size - 1}] = {255 >> -x.channels % 8};"
    inside = lines(
        f"memcpy(signs + t * {size}, {row}, {size});",
        all_live if bit_planes(x) == 1 else f"memcpy(live + t * {size}, {row} + {size}, {size});",
    )
    outside = lines(
        f"memset(signs + t * {size}, {255 * (pad > 0)}, {size});",
        all_live if pad else f"memset(live + t * {size}, 0, {size});",
    )

    def count(j: int) -> str:
        at = f"(c + {j}) * {depth} + k"
        if not has_zeros:
            return f"differ{j} += popcount((a ^ word(weights + {at})) & m);"
        both = f"(m & word(non_zero + {at}))"
        return f"differ{j} += popcount((a ^ word(weights + {at})) & {both}); total{j} += popcount({both});"

    each = range(together)
    words = f"for (int32_t k = 0; k < {depth}; k += 8)"
    return lines(
        array("weights", packed(by_tap > 0)),
        array("non_zero", packed(by_tap != 0)) if has_zeros else "",
        f"uint8_t *signs = {memory.temporary('uint8_t', depth)}, *live = {memory.temporary('uint8_t', depth)};",
        f"memset(signs + {depth - 8}, 0, 8); memset(live + {depth - 8}, 0, 8);",
        over_window(window, x, y, block("if (q >= 0)", inside) + block(" else", outside)),
        "" if has_zeros else lines("int32_t total = 0;", f"{words} total += popcount(word(live + k));"),
        block(
            f"for (int32_t c = 0; c < {y.channels}; c += {together})",
            *(f"int32_t differ{j} = 0, total{j} = {'0' if has_zeros else 'total'};" for j in each),
            block(words, "const uint64_t a = word(signs + k), m = word(live + k);", *map(count, each)),
            *(f"y[c + {j}] = total{j} - 2 * differ{j};" for j in each),
        ),
    )


def _on_numbers(
    node: Product, window: Window | None, groups: int, pad: float, x: Value, y: Value, memory: Memory
) -> str:
    """Each input is added into its group's channels: a loop that compilers turn into vectors."""
    kind, whole = element_type(y), y.bound is not None
    inputs, outputs = x.channels // groups, y.channels // groups
    # (tap, input channel, output channel of its group)
    weights = node.weight.reshape(groups, outputs, inputs, -1).transpose(3, 0, 2, 1).reshape(-1, x.channels, outputs)
    into = f"y[i / {inputs} * {outputs} + c]"
    if not node.levels:
        tables = array("weights", weights)
        add = loop("c", outputs, f"{into} += v * weights[(t * {x.channels} + i) * {outputs} + c];")
    else:
        planes = [np.packbits(weights.ravel() >> plane & 1, bitorder="little") for plane in range(node.weight_bits)]
        tables = array("levels", np.array(node.levels, np.int32 if whole else np.float32))
        if len(planes) == 1 and outputs % 32 == 0:
            tables = lines(
                tables, array("lanes", 1 << np.arange(32, dtype=np.uint32)), array("weights", planes[0].view("<u4"))
            )
            word = f"const uint32_t bits = weights[(t * {x.channels} + i) * {outputs // 32} + w];"
            lanes = loop("c", 32, f"y[i / {inputs} * {outputs} + w * 32 + c] += bits & lanes[c] ? high : low;")
            add = lines(
                f"const {kind} low = v * levels[0], high = v * levels[1];", loop("w", outputs // 32, word, lanes)
            )
        else:
            tables = lines(tables, *(array(f"plane{index}", plane) for index, plane in enumerate(planes)))
            code = " | ".join(f"BIT(plane{index}, k) << {index}" for index in range(len(planes)))
            add = loop(
                "c",
                outputs,
                f"const int32_t k = (t * {x.channels} + i) * {outputs} + c;",
                f"{into} += v * levels[{code}];",
            )
    value = f"const {kind} v = q < 0 ? {number(pad, whole)} : ({kind}){memory.element(node.inputs[0], 'i', 'q')};"
    return lines(
        tables, loop("c", y.channels, "y[c] = 0;"), over_window(window, x, y, loop("i", x.channels, value, add))
    )
