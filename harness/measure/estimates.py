"""Compares every estimator with the true FSD, on the user's checkpoints and data."""

import dataclasses
import math
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from fsdbench.datasets.readers.files import UserData, read_data
from fsdbench.datasets.readers.inputs import dims
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.estimators import FsdError, Unsupported, create, fit, true_fsd
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.options import format_options
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.selection import Key, Selection, pick
from fsdbench.estimators.networks.checks import require_deterministic
from fsdbench.estimators.networks.handling import contents, placement, two_or_more
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.harness.measure.pairs import Pairs
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.shapes import has_embedding, outputs_of, shape_for
from fsdbench.harness.planning.methods import Method
from fsdbench.reports.measurements import Measurement, Row

Say = Callable[[str], None]
Examples = tuple[Tensor, Tensor | None]

_TRIAL_ROWS = 8


@dataclass(frozen=True)
class Request:
    factory: ModelFactory
    anchor: str
    others: Sequence[str]
    data: Path
    reading: ReadOptions
    split: str
    methods: Sequence[Method]
    distance: Distance
    output_key: Key | None
    samples: int
    seed: int
    device: str
    float64: bool
    key: str | None
    unpickle: bool


def run_measurement(request: Request, say: Say) -> Measurement:
    """Bad input raises `FsdError` before any estimator runs. `say` gets notes and progress."""
    notes: list[str] = []

    def note(*remarks: str) -> None:
        notes.extend(remarks)
        for remark in remarks:
            say(remark)

    pairs = Pairs(
        request.factory,
        request.anchor,
        request.others,
        device=request.device,
        float64=request.float64,
        key=request.key,
        unpickle=request.unpickle,
    )
    note(*pairs.notes)
    dtype, _ = placement(pairs.anchor)
    data = read_data(
        request.data,
        float64=dtype == torch.float64,
        has_embedding=has_embedding(pairs.anchor),
        **vars(request.reading),
    )
    note(*data.notes)
    inputs, labels = _split(request, data)
    with full_precision():
        inputs, remarks = shape_for(
            pairs.anchor,
            inputs,
            fixed=bool(request.reading.shape),
            moved_channels=data.moved_channels,
        )
        note(*remarks)
        _check_outputs(request, pairs, inputs[:_TRIAL_ROWS])
        part = f" of the {request.split} split" * (data.test_inputs is not None)
        note(f"Measuring on {len(inputs):,} examples{part}, of shape {dims(inputs.shape[1:])}.")
        truths = {name: _truth(request, pairs, name, inputs) for name in request.others}
        rows = []
        for number, method in enumerate(request.methods, 1):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                found = _estimates(request, pairs, method, (inputs, labels), truths, say)
            cautions = (str(w.message) for w in caught if issubclass(w.category, UserWarning))
            note(*(f"{method.label}: {caution}" for caution in dict.fromkeys(cautions)))
            outcomes = dict.fromkeys(f"{r.status}. {r.message}".removesuffix(". ") for r in found)
            say(f"[{number}/{len(request.methods)}] {method.label}: {'; '.join(outcomes)}")
            rows += found
    return Measurement(
        model=request.factory.name,
        anchor=request.anchor,
        data=str(request.data),
        examples=len(inputs),
        distance=request.distance.name,
        temperature=request.distance.temperature,
        seed=request.seed,
        rows=rows,
        notes=notes,
        provenance={
            "model_source": request.factory.source,
            "data_fingerprint": data.fingerprint,
            "reading": dataclasses.asdict(request.reading) | {"split": request.split},
            "key": request.key,
            "output_key": request.output_key,
            "dtype": str(dtype),
            "device": request.device,
            "versions": {name: version(name) for name in ("fsdbench", "torch", "numpy")},
        },
    )


def _split(request: Request, data: UserData) -> Examples:
    if request.split == "train":
        return data.inputs, data.labels
    if data.test_inputs is None:
        raise FsdError(f"{request.data} has no test split.")
    return data.test_inputs, data.test_labels


def _check_outputs(request: Request, pairs: Pairs, inputs: Tensor) -> None:
    """Find the faults of the model and of `--output-key` before any estimator runs."""
    dtype, device = placement(pairs.anchor)
    inputs = two_or_more(next(iter(Batches(inputs, dtype, device)))[0])
    request.distance.require_logits(_outputs(pairs.anchor, inputs, request.output_key))
    view = Selection(output_key=request.output_key).view
    with private_randomness(0, device), evaluating(pairs.anchor, device):
        require_deterministic(
            view(pairs.anchor), inputs, "model", view(pairs.other(request.anchor))
        )


def _outputs(network: nn.Module, inputs: Tensor, key: Key | None) -> Tensor:
    try:
        outputs = outputs_of(network, inputs)
    except Exception as error:
        raise FsdError(f"The model fails on the data: {describe(error)}") from error
    if key is not None:
        outputs = pick(outputs, key, "--output-key", "the model's output")
    if not isinstance(outputs, Tensor):
        raise FsdError(
            f"The model's output is {contents(outputs)}. Choose the tensor to compare with "
            "--output-key, by name or by position from 0."
        )
    if not outputs.is_floating_point():
        raise FsdError(f"The model returns {outputs.dtype}. Have it return its raw outputs.")
    return outputs


def _truth(request: Request, pairs: Pairs, name: str, inputs: Tensor) -> float:
    model, distance = pairs.other(name), request.distance
    try:
        return true_fsd(
            pairs.anchor,
            model,
            inputs,
            distance=distance.name,
            temperature=distance.temperature,
            output_key=request.output_key,
        )
    except Exception as error:
        raise FsdError(f"No true FSD for {name}: {describe(error)}") from error


def _estimates(
    request: Request,
    pairs: Pairs,
    method: Method,
    examples: Examples,
    truths: dict[str, float],
    say: Say,
) -> list[Row]:
    # `samples=None` already means every stored example.
    if method.options.get("samples") is not None:
        method = method.with_samples(request.samples)
    rows = [
        Row(name, method.name, method.label, format_options(method.options), truth)
        for name, truth in truths.items()
    ]
    shown: set[str] = set()

    def stopped(row: Row, error: BaseException) -> Row:
        if not isinstance(error, FsdError) and describe(error) not in shown:
            shown.add(describe(error))
            say(traceback.format_exc().rstrip())
        status = "skipped" if isinstance(error, Unsupported) else "failed"
        return dataclasses.replace(row, status=status, message=" ".join(describe(error).split()))

    try:
        summary = fit(
            create(method.name, **method.options),
            pairs.anchor,
            examples,
            distance=request.distance.name,
            temperature=request.distance.temperature,
            seed=request.seed,
            output_key=request.output_key,
        )
    except (Exception, SystemExit) as error:
        return [stopped(row, error) for row in rows]
    for index, row in enumerate(rows):
        model = pairs.other(row.other)
        try:
            # All checkpoints share one draw, as they share one coreset.
            with torch.no_grad():
                estimate = float(summary(model, draw=0))
            if not math.isfinite(estimate):
                raise FsdError(f"The estimate is {estimate}.")
            rows[index] = dataclasses.replace(row, estimate=estimate, nbytes=summary.nbytes)
        except (Exception, SystemExit) as error:
            rows[index] = stopped(row, error)
    pairs.forget()
    return rows
