"""The checkpoint's file, which `torch.load(weights_only=True)` opens, and its older format."""

import ast
import contextlib
import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qnets.files import StrPath, replacing

VERSION = 2
_FORMAT_1_SETTINGS = "threshold bits ratio kernel_size stride padding dilation groups pad_value weight_lims p"


def write(state: dict[str, Any], path: StrPath) -> None:
    content = io.BytesIO()  # torch.save would garble the error of a full disk
    torch.save({"qnets_checkpoint": VERSION, **_without_numpy(state)}, content)
    with replacing(path) as file:
        file.write(content.getbuffer())


def read(path: StrPath) -> dict[str, Any]:
    """A checkpoint that is whole, in the present format."""
    try:
        with zipfile.ZipFile(Path(path)) as archive:  # torch.load does not test the checksums that torch.save writes
            if archive.testzip():
                raise ValueError("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["qnets_checkpoint"]
    except Exception as error:  # a damaged file raises whatever its parser trips on
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged or is not a qnets checkpoint ({reason}); it was left as it is") from error
    if version not in (1, VERSION):
        raise ValueError(f"{path} has checkpoint format {version}, and this qnets reads up to {VERSION}; upgrade qnets")
    return _from_format_1(state) if version == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """It described less, and with text, and listed the estimators' numbers in the order of their quantizers."""
    start, estimators = state["identity"], iter(state["estimators"])
    fields: dict[tuple[str, str], Any] = {}
    for name, kind, texts in start.pop("model")[0]:
        start[f"model's layer {name}"] = kind
        for field, text in zip(_FORMAT_1_SETTINGS.split(), texts, strict=False):
            with contextlib.suppress(ValueError, SyntaxError):
                if (value := ast.literal_eval(text)) is not None:
                    start[f"model's layer {name}.{field}"] = list(value) if isinstance(value, tuple) else value
        if texts[-2] != "None":
            start[f"model's layer {name}.estimator"] = texts[-2]
            fields |= {(f"{name}.estimator", field): value for field, value in next(estimators, {}).items()}
    start["seed"] = state["seed"]
    return state | {
        "start": start,
        "now": start,
        "fields": fields,
        "other parameters": [],
        "probe": None,
        "asked": None,
        "best": None,
    }


def _without_numpy(state: Any) -> Any:
    """A schedule written with NumPy leaves its scalars in the state, and `weights_only` would refuse them."""
    if type(state) is dict:
        return {key: _without_numpy(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_without_numpy, state))
    return state.item() if isinstance(state, np.generic) else state
