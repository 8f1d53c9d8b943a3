"""Placing the values that steps pass to each other in one block of memory, reusing what is no longer needed."""

from dataclasses import dataclass

from qnets.backends.cpu.kernels.steps import round_up


@dataclass(eq=False)
class Buffer:
    """One image's rows of a value. It is in use from step `first` to step `last`.

    It may take the place of the buffer that it `overwrites`, if the step that writes it is the last to read that one.
    """

    positions: int
    stride: int
    first: int = -1
    last: int = -1
    start: int = 0
    overwrites: "Buffer | None" = None

    def touch(self, step: int) -> None:
        self.first, self.last = step if self.first < 0 else self.first, step


def place(buffers: list[Buffer], images: int, alignment: int = 64) -> int:
    """Gives each buffer the lowest `start` that is free while it is in use. Returns the arena's size."""
    live: list[tuple[int, int, Buffer]] = []
    size = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        live = sorted((entry for entry in live if entry[2].last >= buffer.first), key=lambda entry: entry[0])
        length, buffer.start = round_up(images * buffer.positions * buffer.stride, alignment), 0
        for start, end, _ in live:
            if buffer.start + length <= start:
                break
            buffer.start = end
        if buffer.overwrites and buffer.overwrites.last == buffer.first:
            buffer.start = buffer.overwrites.start
        live.append((buffer.start, buffer.start + length, buffer))
        size = max(size, buffer.start + length)
    return size
