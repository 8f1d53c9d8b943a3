"""The fully connected layer."""

import torch
from torch import Tensor, nn

from qnets.checks import check_sizes
from qnets.layers.base import IDENTITY, SIGN, TERNARY, Activation, Init, QuantLayer
from qnets.layers.channelwise import Normalized
from qnets.layers.packed import packed_linear
from qnets.layers.sparsity import L0Gate
from qnets.quantizers import Identity, Quantizer
from qnets.quantizers.clipping import Bounds
from qnets.torch_internals import has_hooks, member_tables


class QuantDense(QuantLayer):
    """y = output_quantizer(activation(norm(input_quantizer(x) · weight_quantizer(W)ᵀ + b)))

    Maps (..., in_features) to (..., out_features). `None` for a quantizer means `Identity()`.

    Args:
        in_features: The size of an input row.
        out_features: The size of an output row.
        activation: A module or a function, applied between the batchnorm and the output quantizer.
        weight_quantizer: Rounds the latent weights.
        input_quantizer: Rounds the input.
        output_quantizer: Rounds the output. Give a network's last layer `None`, for real logits.
        weight_sparsifier: Learns which weights to drop: see `L0Gate`.
        batchnorm: Whether to have a stock batchnorm, or a module to use in its place.
        bias: Whether to add a float bias.
        weight_lims: The latent weights are clipped to these after each optimizer step; `None` leaves them free.
        init: Fills the weight tensor, as those of `torch.nn.init` do. The default is Glorot uniform, widened if
            the quantizer would round most weights to zero.
        device: Where the parameters are made.
        dtype: The parameters' type.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation = None,
        *,
        weight_quantizer: Quantizer | None = TERNARY,
        input_quantizer: Quantizer | None = IDENTITY,
        output_quantizer: Quantizer | None = SIGN,
        weight_sparsifier: L0Gate | None = None,
        batchnorm: bool | nn.Module = True,
        bias: bool = False,
        weight_lims: Bounds | None = (-1, 1),
        init: Init = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        super().__init__(
            (out_features, in_features),
            activation,
            weight_quantizer=weight_quantizer,
            input_quantizer=input_quantizer,
            output_quantizer=output_quantizer,
            weight_sparsifier=weight_sparsifier,
            pool=nn.Identity(),
            batchnorm=batchnorm,
            bias=bias,
            weight_lims=weight_lims,
            init=init,
            device=device,
            dtype=dtype,
        )
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        if type(self).product is QuantLayer.product and (sums := packed_linear(self, x)) is not None:
            return self._tail(sums)
        if x.shape[-1:] != (self.in_features,):
            hint = "; put nn.Flatten() before this layer" if x.shape[1:].numel() == self.in_features else ""
            raise ValueError(f"QuantDense expected rows of {self.in_features} features, got {tuple(x.shape)}{hint}")
        if x.ndim == 2:
            return super().forward(x)
        if isinstance(self.input_quantizer, Normalized):
            self.input_quantizer.expect_sequences()
        # The batchnorm wants the features second.
        return super().forward(x.reshape(-1, self.in_features)).reshape(*x.shape[:-1], self.out_features)

    def _tail(self, sums: Tensor) -> Tensor:
        """What follows a packed product, which for one row is as quick as a few calls of an identity."""
        children, y = member_tables(self)[0], sums
        for part in (children["norm"], children["activation"], children["output_quantizer"]):
            if type(part) not in (nn.Identity, Identity) or has_hooks(part):
                y = part(y.reshape(-1, self.out_features)).reshape(sums.shape)
        return y

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"
