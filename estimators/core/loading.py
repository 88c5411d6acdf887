"""Opening a saved summary, with a model that supplies the code."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from fsdbench.estimators.basics.archive import checksum, read_archive
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.core.catalog import create
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.core.signature import disagree, first_outputs, signature
from fsdbench.estimators.core.summary import FORMAT_VERSION, Header, Summary, follow
from fsdbench.estimators.core.watch import ROUNDING
from fsdbench.estimators.networks.checks import require_same_shapes
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.handling import placement, require_module, tensors_of
from fsdbench.estimators.networks.settings import described, differences
from fsdbench.estimators.networks.wrappers import unwrapped

# Version 1 recorded the outputs as the device gave them, and a GPU's float32 convolutions keep ten
# bits only. Later versions record them with all bits.
_TEN_BITS = 1e-2


def load(path: str | PathLike[str], model: nn.Module) -> Summary:
    """Open a saved summary.

    Args:
        path: A file that `Summary.save` wrote.
        model: Gives the architecture, dtype and device. It is not changed.
    """
    return restore(*read_archive(Path(path)), model, str(path))


def restore(tensors: State, saved: dict[str, Any], model: nn.Module, path: str) -> Summary:
    """`load`, from an archive's contents. `path` names it in messages."""
    if saved.get("kind") != "summary":
        raise FsdError(f"{path} is not a summary.")
    if (version := saved.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise FsdError(
            f"{path} has format version {version}, and this fsdbench reads "
            f"versions up to {FORMAT_VERSION}. Upgrade fsdbench."
        )
    try:
        header = Header.model_validate(saved)
        estimator = create(header.estimator, **header.options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise FsdError(f"{path} is damaged at {fault['loc'][0]!r}: {fault['msg']}.") from error
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error} Is a plugin not loaded yet?") from error
    require_module(model, "model")
    weights, dtype = under("anchor/", tensors), getattr(torch, header.dtype)
    # Earlier releases saved a wrapped anchor under its wrapper's names.
    model = model if weights.keys() & tensors_of(model).keys() else unwrapped(model)
    anchor = frozen_copy(model, header.shared)
    try:
        own = tensors_of(anchor)
        for name, expected in header.shared.items():
            if name not in own or checksum({"": own.pop(name)}) != expected:
                raise FsdError(
                    f"It shares {name!r} with the model that it was fitted on, and this model's "
                    "is missing, or has other values or another dtype."
                )
        require_same_shapes(weights, own)
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(weights[name])
        _require_same_function(header, anchor)
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error}") from error
    state = follow(estimator, under("state/", tensors), dtype, anchor)
    kept = ("distance", "seed", "count", "input_shape", "calls", "selection", "spans", "scale")
    fields = {name: getattr(header, name) for name in kept}
    summary = Summary(estimator, state, anchor, **fields, shared=tuple(header.shared))
    summary._require_independent(model)
    return summary


def _require_same_function(header: Header, anchor: nn.Module) -> None:
    advice = (
        "Pass a model of the architecture that the summary was fitted on, with its adapters and "
        "other switches as they were then."
    )
    if header.signature is None:
        if cause := differences(header.settings, described(anchor)):
            raise FsdError(f"The model's settings are not the anchor's: {cause}. {advice}")
        return
    found, dtypes = _outputs(header, anchor), (getattr(torch, header.dtype), placement(anchor)[0])
    if not disagree(header.signature, found, ROUNDING, *dtypes):
        return
    if not disagree(header.signature, found, _TEN_BITS, *dtypes):
        if header.dtype == "float32" and header.format_version == 1:
            return
        if torch.float32 in dtypes and _is_rounding(header, anchor, found):
            return
        advice += (
            " If it is that model, this device rounds differently: load the summary on the kind "
            "of device that saved it and move it with summary.to(...), or fit again."
        )
    raise FsdError(
        f"With the anchor's weights, the model does not give the anchor's outputs. {advice}"
    )


def _outputs(header: Header, anchor: nn.Module) -> list[float] | None:
    view = header.selection.view(anchor)
    if header.format_version == 1:
        return first_outputs(view, header.input_shape or ())
    return signature(view, header.spans, header.selection.parts)


def _is_rounding(header: Header, anchor: nn.Module, found: list[float] | None) -> bool:
    """Whether this network magnifies float32's rounding to about the size of the disagreement."""
    twin = frozen_copy(anchor).cpu()
    exact, rounded = (_outputs(header, twin.to(dtype)) for dtype in (torch.float64, torch.float32))
    if not (exact and rounded and found and header.signature):
        return False
    return math.dist(header.signature, found) <= 8 * math.dist(exact, rounded)
