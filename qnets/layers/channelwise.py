"""Small float layers that act on each channel alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from qnets import ops
from qnets.layers.running_norm import running_norm
from qnets.ops.quantizing import BATCHNORMS
from qnets.quantizers.base import Quantizer, along

NOTHING = nn.Identity()  # for an absent pool or activation


def unscaled_batchnorm(channels: int, dims: int = 0) -> nn.Module:
    """A stock batchnorm whose scale stays 1, for a layer with `dims` spatial axes: (x − mean) / std + bias."""
    norm = BATCHNORMS[dims](channels)
    norm.weight.requires_grad_(False)
    return norm


class Normalize(nn.Module):
    """Input scaling as a layer, so that it is deployed with the model: (x − mean[c]) / std[c] on (N, C, ...).

    The defaults map [0, 1] to [−1, 1]. Give one number for all channels, or one for each.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float] = 0.5, std: float | Sequence[float] = 0.5) -> None:
        super().__init__()
        if not (torch.as_tensor(std, device="cpu") > 0).all():
            raise ValueError(f"std must be positive, got {std}")
        values = torch.broadcast_tensors(*(torch.as_tensor(v, dtype=torch.float32).reshape(-1) for v in (mean, std)))
        self.register_buffer("mean", values[0].clone())
        self.register_buffer("std", values[1].clone())

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(f"expected floating-point input, got {x.dtype}; for 8-bit pixels use x / 255")
        if len(self.mean) not in (1, x.shape[1]):
            hint = "; if it is channels-last, use x.movedim(-1, 1)" if x.shape[-1] == len(self.mean) else ""
            raise ValueError(f"expected input shaped (N, {len(self.mean)}, ...), got {tuple(x.shape)}{hint}")
        return (x - along(self.mean, x, 1)) / along(self.std, x, 1)


class ShiftedPReLU(nn.Module):
    """ReActNet's RPReLU (Liu et al., 2020): prelu(x − before[c]) + after[c] on (N, C, ...), all three learned."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.before = nn.Parameter(torch.zeros(channels))
        self.prelu = nn.PReLU(channels)
        self.after = nn.Parameter(torch.zeros(channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.before)
        nn.init.zeros_(self.after)

    def forward(self, x: Tensor) -> Tensor:
        return self.prelu(x - along(self.before, x, 1)) + along(self.after, x, 1)


class Function(nn.Module):
    """An activation function as a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


class Normalized(Quantizer):
    """quantizer(batchnorm(x)) on (N, C, ...), for inputs that are not centred, such as a ReLU's (as in XNOR-Net).

    With `causal`, training too uses the statistics of earlier batches, so that no position of a sequence sees another.
    `None` turns that on once its `QuantDense` is given more than rows.
    """

    _causal: bool | None = False

    def __init__(self, quantizer: Quantizer, channels: int, dims: int = 0, *, causal: bool | None = False) -> None:
        if not isinstance(quantizer, Quantizer):
            raise TypeError(f"Normalized wraps a quantizer such as Sign(), got {quantizer!r}")
        super().__init__(quantizer.estimator)
        self.norm, self.quantizer, self.levels = BATCHNORMS[dims](channels), quantizer, quantizer.levels
        self._causal = causal

    def expect_sequences(self) -> None:
        if self._causal is None:
            self._causal = True

    def forward(self, x: Tensor) -> Tensor:
        if self._causal and self.training and self.norm.training:
            return self.quantizer(running_norm(x, self.norm))
        return ops.norm_quantize(x, self.norm, NOTHING, self.quantizer)

    def extra_repr(self) -> str:
        return ""
