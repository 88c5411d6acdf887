"""Compares every estimator with the true FSD, on the user's checkpoints and data."""

import dataclasses
import math
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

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
from fsdbench.harness.measure.examples import Examples, Source
from fsdbench.harness.measure.pairs import Pairs, PretrainedPairs
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.shapes import outputs_of
from fsdbench.harness.planning.methods import Method
from fsdbench.reports.measurements import Measurement, Row

Say = Callable[[str], None]
AnyPairs = Pairs | PretrainedPairs

_TRIAL_ROWS = 8
_SAMPLES = {"example": 4000, "position": 64}


@dataclass(frozen=True)
class Request:
    factory: ModelFactory | None
    """None: the anchor and the others are pretrained models."""
    anchor: str
    others: Sequence[str]
    source: Source
    methods: Sequence[Method]
    distance: str | None
    """It, `per` and `samples` follow from the kind of data if they are None."""
    temperature: float
    per: str | None
    layer: str | None
    output_key: Key | None
    samples: int | None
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

    pairs = _pairs(request)
    note(*pairs.notes)
    source, factory = request.source, request.factory
    with full_precision():
        examples = source.read(pairs.anchor, [] if factory else [request.anchor, *request.others])
        note(*examples.notes)
        usual = examples.distance if request.layer is None else "euclidean"
        distance = Distance(request.distance or usual, request.temperature)
        choices: dict[str, Any] = {
            "distance": distance.name,
            "temperature": distance.temperature,
            "output_key": request.output_key,
            "per": request.per or examples.per,
            "layer": request.layer,
        }
        if factory is not None and request.layer is None:
            _check_outputs(request, pairs, distance, examples.data[0][:_TRIAL_ROWS])
        note(f"Measuring on {examples.description}.")
        truths = {name: _truth(pairs, name, examples, choices) for name in request.others}
        rows = []
        for number, method in enumerate(request.methods, 1):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                found = _estimates(request, pairs, method, examples, choices, truths, say)
            cautions = (str(w.message) for w in caught if issubclass(w.category, UserWarning))
            note(*(f"{method.label}: {caution}" for caution in dict.fromkeys(cautions)))
            outcomes = dict.fromkeys(f"{r.status}. {r.message}".removesuffix(". ") for r in found)
            say(f"[{number}/{len(request.methods)}] {method.label}: {'; '.join(outcomes)}")
            rows += found
    return Measurement(
        model=factory.name if factory else type(pairs.anchor).__name__,
        anchor=request.anchor,
        data=str(source.path),
        examples=len(examples.order),
        distance=distance.name,
        temperature=distance.temperature,
        seed=request.seed,
        rows=rows,
        notes=notes,
        provenance={
            "model_source": factory and factory.source,
            "data_fingerprint": examples.fingerprint,
            "reading": dataclasses.asdict(source.reading)
            | {"split": source.split, "max_length": source.max_length},
            "key": request.key,
            "output_key": request.output_key,
            "per": choices["per"],
            "layer": request.layer,
            "dtype": str(placement(pairs.anchor)[0]),
            "device": request.device,
            "versions": {name: version(name) for name in ("fsdbench", "torch", "numpy")},
        },
    )


def _pairs(request: Request) -> AnyPairs:
    anchor, others, device, float64 = (
        request.anchor,
        request.others,
        request.device,
        request.float64,
    )
    if request.factory is None:
        trusts = request.source.trust_remote_code
        return PretrainedPairs(
            anchor, others, device=device, float64=float64, trust_remote_code=trusts
        )
    key, unpickle = request.key, request.unpickle
    return Pairs(
        request.factory, anchor, others, device=device, float64=float64, key=key, unpickle=unpickle
    )


def _check_outputs(request: Request, pairs: AnyPairs, distance: Distance, inputs: Tensor) -> None:
    """Find the faults of the model and of `--output-key` before any estimator runs."""
    dtype, device = placement(pairs.anchor)
    inputs = two_or_more(next(iter(Batches(inputs, dtype, device)))[0])
    distance.require_logits(_outputs(pairs.anchor, inputs, request.output_key))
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


def _truth(pairs: AnyPairs, name: str, examples: Examples, choices: dict[str, Any]) -> float:
    model = pairs.other(name)
    try:
        return true_fsd(pairs.anchor, model, examples.data, **choices)
    except Exception as error:
        raise FsdError(f"No true FSD for {name}: {describe(error)}") from error


def _estimates(
    request: Request,
    pairs: AnyPairs,
    method: Method,
    examples: Examples,
    choices: dict[str, Any],
    truths: dict[str, float],
    say: Say,
) -> list[Row]:
    # `samples=None` already means every stored example.
    if method.options.get("samples") is not None:
        method = method.with_samples(request.samples or _SAMPLES[examples.per])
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
            examples.data,
            seed=request.seed,
            **choices,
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
