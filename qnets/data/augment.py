"""Flips and shifts of whole batches, on whichever device holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Augment:
    """Moves each image by up to `shift` pixels, reflecting at the edges, and mirrors it in alternate epochs.

    Alternating shows each image both ways in any two epochs, which random flips do not (Jordan, 2024).
    """

    flip: bool
    shift: int

    def __call__(self, images: Tensor, labels: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """`turns` (N,) is odd for the images to mirror. Labels (N, ..., H, W) are masks, and move with their images."""
        _, _, height, width = images.shape
        ys, xs = self._moved(height, images), self._moved(width, images)
        if self.flip:
            xs = torch.where(turns[:, None] % 2 == 1, xs.flip(1), xs)
        sources = (ys[:, :, None] * width + xs[:, None, :]).flatten(1)
        return _gathered(images, sources), _gathered(labels, sources) if labels.ndim > 2 else labels

    def _moved(self, length: int, images: Tensor) -> Tensor:
        offsets = torch.randint(-self.shift, self.shift + 1, (len(images), 1), device=images.device)
        positions = (torch.arange(length, device=images.device) + offsets).abs()
        return length - 1 - (length - 1 - positions).abs()


def _gathered(images: Tensor, sources: Tensor) -> Tensor:
    pixels = images.reshape(len(images), -1, sources.shape[1])
    return pixels.gather(2, sources[:, None].expand_as(pixels)).view(images.shape)
