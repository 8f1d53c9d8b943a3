"""Where a run computes, and in what format."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qnets.data import Batches
from qnets.layers.base import quantized_layers
from qnets.layers.inspection import device_of, takes, takes_floats
from qnets.levels import is_signs
from qnets.tensors import Tensors, leaves, mapped
from qnets.torch_internals import cpu_has_bfloat16


def choose_device(device: torch.device | str = "auto") -> torch.device:
    """For "auto": this process's CUDA device, else MPS, else the CPU."""
    if device == "auto":
        mps = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) == 1  # gloo cannot share it
        device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if str(device) == "cuda":
        if not torch.cuda.is_available():
            raise ValueError('torch finds no CUDA device here; use device="auto" or device="cpu"')
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device(device)


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """A CUDA graph cannot be captured on the default stream, and autograd wants all of a run's steps on one."""
    if device.type != "cuda":
        yield
        return
    outer, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(outer)
    torch.cuda.empty_cache()  # what other streams freed is of no use to this one
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        side.synchronize()  # not just an order, since tensors that were made here are freed on the outer stream


@functools.cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    """Each new stream would reserve memory of its own."""
    return torch.cuda.Stream(device)


@contextmanager
def seeded_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the CPU's generator and this device's, and then puts them back. `torch.manual_seed` would reset all."""
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


def resident(data: Any, device: torch.device) -> Any:
    """Moves in-memory data to a CUDA device, if it leaves three quarters of the free memory for the model."""
    if device.type != "cuda" or not isinstance(data, Batches):
        return data
    nbytes = sum(part.nbytes for part in leaves((data.x, data.y)))
    return data.to(device) if nbytes < torch.cuda.mem_get_info(device)[0] / 4 else data


def device_for(model: Any) -> torch.device | None:
    """Where its batches must be. A packed model runs wherever they are."""
    return device_of(model) if isinstance(model, nn.Module) else None


def sent(batch: Tensors, device: torch.device | None) -> Tensors:
    """On a device, or else all where the first tensor is."""
    return mapped(functools.partial(_send, device=device or leaves(batch)[0].device), batch)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned memory lets the copy to a CUDA device run without stalling the host."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Where it is emulated it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def gains_from_bfloat16(model: nn.Module, device: torch.device) -> bool:
    """Whether autocast speeds up training. The CPU's bit kernels work in float32, so it would only add conversions."""
    on_bits = device.type == "cpu" and any(
        is_signs(quantizer.levels) and is_signs(layer.weight_levels)
        for layer in quantized_layers(model).values()
        for quantizer in (layer.input_quantizer, layer.output_quantizer)
    )
    return has_fast_bfloat16(device) and has_convolutions(model) and not on_bits


def best_form(model: Any, x: Tensors) -> Callable[[Tensors], Tensors]:
    """A function that gives batches like `x` the type that this model takes, and the memory order that is fastest."""
    if not isinstance(x, Tensor):
        return _unchanged
    if not x.is_floating_point():
        return Tensor.float if takes_floats(model, x) else _unchanged
    # MPS has had faults with channels-last, and a `view` in a model's forward needs the usual order.
    suits = x.ndim == 4 and not x.is_mps and has_convolutions(model) and takes(model, _channels_last(x[:2]))
    return _channels_last if suits else _unchanged


def has_convolutions(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(parameter.ndim == 4 for parameter in model.parameters())


def _unchanged(x: Tensors) -> Tensors:
    return x


def _channels_last(x: Tensor) -> Tensor:
    # Not `contiguous`, which leaves an image of one channel as it is.
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
