"""Opening a saved summary, with a model that supplies the code."""

from os import PathLike
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import nn

from fsdbench.estimators.basics.archive import read_archive
from fsdbench.estimators.basics.errors import FsdError, warn
from fsdbench.estimators.core.catalog import create
from fsdbench.estimators.core.interface import under
from fsdbench.estimators.core.signature import disagree, first_outputs, signature
from fsdbench.estimators.core.summary import FORMAT_VERSION, Header, Summary, follow
from fsdbench.estimators.core.watch import ROUNDING
from fsdbench.estimators.networks.checks import require_same_shapes
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.handling import placement, tensors_of

# Room for a file from a GPU, whose float32 convolutions may have kept ten bits only.
_OTHER_FUNCTION = 1e-2


def load(path: str | PathLike[str], model: nn.Module) -> Summary:
    """Open a saved summary.

    Args:
        path: A file that `Summary.save` wrote.
        model: Gives the architecture, dtype and device. It is not changed.
    """
    tensors, saved = read_archive(Path(path))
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
    anchor, dtype = frozen_copy(model), getattr(torch, header.dtype)
    try:
        weights = under("anchor/", tensors)
        require_same_shapes(weights, tensors_of(anchor))
        with torch.no_grad():
            for name, tensor in tensors_of(anchor).items():
                tensor.copy_(weights[name])
        _check_signature(header, anchor, path)
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error}") from error
    state = follow(estimator, under("state/", tensors), dtype, anchor)
    kept = ("distance", "seed", "count", "input_shape", "calls", "selection", "spans")
    summary = Summary(estimator, state, anchor, **{name: getattr(header, name) for name in kept})
    summary._require_independent(model)
    return summary


def _check_signature(header: Header, anchor: nn.Module, path: str | PathLike[str]) -> None:
    view, dtypes = (
        header.selection.view(anchor),
        (getattr(torch, header.dtype), placement(anchor)[0]),
    )
    if header.signature is None:
        warn(
            f"{path} records none of the anchor's outputs, so nothing shows whether the model has "
            "the anchor's code and switches, such as an adapter's."
        )
        return
    first_version = header.format_version == 1
    if first_version:
        found = first_outputs(view, header.input_shape or ())
    else:
        found = signature(view, header.spans, header.selection.parts)
    advice = (
        "Pass a model of the architecture that the summary was fitted on, with its adapters and "
        "other switches as they were then."
    )
    if disagree(header.signature, found, _OTHER_FUNCTION, *dtypes):
        raise FsdError(
            f"With the anchor's weights, the model does not give the anchor's outputs. {advice}"
        )
    if not first_version and disagree(header.signature, found, ROUNDING, *dtypes):
        warn(f"With the weights in {path}, the model's outputs are a little off. {advice}")
