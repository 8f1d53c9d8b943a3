"""What a kernel is compiled for: where it reads, what it does as it writes, and its tile."""

import math
from dataclasses import dataclass, replace

from qnets.window import Geometry, Shape


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a window. Each `step` is what a move along this axis adds to a flat index.

    A cell is a position of the output, and its corners are the windows that are pooled into it.
    """

    is_padded: bool = False
    before: int = 0
    stride: int = 1
    dilation: int = 1
    length: int = 1
    cells: int = 1
    kernel: int = 1
    pool: int = 1
    step: int = 1
    cell_step: int = 1
    tap_step: int = 1
    corner_step: int = 1


@dataclass(frozen=True)
class Reading:
    """Windows over a (N, positions, pitch) tensor, of which each group reads `channels`. Padding holds `fill`."""

    z: Axis
    y: Axis
    x: Axis
    fill: float
    channels: int
    pitch: int
    groups: int
    positions: int
    cells: int
    taps: int
    corners: int


def reading(geometry: Geometry, size: Shape, channels: int, pitch: int, groups: int = 1) -> Reading:
    """For an input of this size, with up to three spatial axes."""
    window, cells, pool = geometry.window, geometry.output_size(size), geometry.pool or (1,) * len(size)
    shapes, axes = (size, cells, window.kernel, pool), [Axis()] * (3 - len(size))
    for index, (before, after) in enumerate(window.margins):
        lengths = [shape[index] for shape in shapes]
        steps = [math.prod(shape[index + 1 :]) for shape in shapes]
        axes.append(Axis(before + after > 0, before, window.stride[index], window.dilation[index], *lengths, *steps))
    z, y, x = axes
    return Reading(z, y, x, geometry.pad_value, channels, pitch, groups, *map(math.prod, shapes))


@dataclass(frozen=True)
class Writing:
    """The stages that follow the sums, in order. A code rises by `code_step` for each threshold that is passed.

    `falls` says whether some channel's comparisons are inverted, and `pitch` is the bytes of one position's codes.
    """

    channels: int
    pitch: int
    offset: bool
    affine: bool
    prelu: bool
    clip: bool
    thresholds: int = 0
    falls: bool = False
    first_code: int = 0
    code_step: int = 0


@dataclass(frozen=True)
class Tile:
    """The rows and outputs of one program, and the depth that it multiplies at once."""

    rows: int
    outputs: int
    depth: int = 1
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class Chip:
    """A GPU's number of multiprocessors, and its architecture, such as 90 for sm_90."""

    processors: int
    architecture: int


LARGE, MEDIUM, SMALL = Tile(128, 128, 128, 8, 3), Tile(64, 128, 128, 4, 3), Tile(64, 32, 256, 4, 4)
FLOAT_DEPTH, MAP_ELEMENTS = 16, 2048


def product_tile(rows: int, outputs: int, read: Reading, is_whole: bool, adds: bool, chip: Chip) -> Tile:
    """The largest tile of which there are enough to fill the chip, cut down to a narrow layer.

    The large one has no registers to spare for float operands, or for a shortcut that it `adds`.
    """

    def count(tile: Tile) -> int:
        return -(-rows // tile.rows) * -(-outputs // tile.outputs) * read.groups

    tile = MEDIUM if 2 * count(MEDIUM) >= chip.processors else SMALL
    if is_whole and not adds and count(LARGE) >= chip.processors:
        tile = LARGE
    depth = min(tile.depth, max(32, read.channels & -read.channels)) if is_whole else FLOAT_DEPTH
    # These multiply straight from shared memory, so four warps have registers enough, and two programs fit at once.
    warps = 4 if 90 <= chip.architecture < 120 and depth == LARGE.depth else tile.warps
    return replace(tile, outputs=min(tile.outputs, max(32, _power_of_two(outputs))), depth=depth, warps=warps)


def map_tile(channels: int) -> Tile:
    outputs = min(128, _power_of_two(channels))
    return Tile(MAP_ELEMENTS // outputs, outputs)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
