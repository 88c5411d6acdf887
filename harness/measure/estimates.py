"""Compares estimators with the true FSD, on the user's checkpoints and data."""

import dataclasses
import math
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import torch

from fsdbench.estimators import FsdError, Unsupported, drift, fit
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.options import format_options
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.curvature.gauss_newton import backward_passes
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.measure.comparison import Comparison, Loaded
from fsdbench.harness.planning.methods import Method
from fsdbench.reports.measurements import Measurement, Row, estimate_lines, truth_lines

Say = Callable[[str], None]

SECONDS = 60.0
"""About how long an estimator may take, unless the user has named it."""
_GRACE = 1.25
_SAMPLES = {"example": 4000, "text": 64}
# What stored examples cost, in passes of one network over them and their padding.
_PASSES_TO_RUN, _PASSES_TO_LINEARIZE = 3, 12
_LEAST_EXAMPLES = 8
_USUAL_OUTPUTS = 10  # For which estimators state the cost of a fit.


@dataclass(frozen=True)
class Request:
    comparison: Comparison
    methods: Sequence[Method]
    are_named: bool
    """Whether the user chose the methods. Otherwise those that take too long are left out."""
    samples: int | None
    """None: as many as suit the kind of data."""
    seed: int


class _TooSlow(BaseException):
    """Like an interrupt, it passes through an estimator's own handlers."""


def run_measurement(request: Request, say: Say, show: Say) -> Measurement:
    """Bad input raises `FsdError` before any estimator runs.

    `say` gets notes, and `show` the lines of the results as soon as each is known.
    """
    asked, notes = request.comparison, list[str]()

    def note(remark: str) -> None:
        notes.append(remark)
        say(remark)

    with full_precision():
        loaded = asked.load(note, merge=True)
        note(f"Measuring on {loaded.data.description}.")
        result, seconds = _described(request, loaded, notes), math.inf
        truths: dict[str, float] = {}
        for name in asked.others:
            model, start = loaded.models.other(name), time.perf_counter()
            try:
                truths[name] = drift(
                    loaded.models.anchor, model, loaded.data.data, **loaded.options
                ).mean
            except Exception as error:
                raise FsdError(f"No true FSD for {name}: {describe(error)}") from error
            seconds = min(seconds, (time.perf_counter() - start) / 2)
        methods = request.methods
        if not request.are_named:
            methods = [_within_a_minute(method, loaded, seconds) for method in methods]
        labels = [method.label for method in methods]
        for line in truth_lines(result, truths, labels):
            show(line)
        for method in methods:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                rows = _estimates(request, loaded, method, truths, seconds, say)
            cautions = (str(w.message) for w in caught if issubclass(w.category, UserWarning))
            for caution in dict.fromkeys(cautions):
                note(f"{method.label}: {caution}")
            for line in estimate_lines(rows, labels):
                show(line)
            result.rows.extend(rows)
    return result


def _described(request: Request, loaded: Loaded, notes: list[str]) -> Measurement:
    """With no rows yet."""
    asked, options, anchor = request.comparison, loaded.options, loaded.models.anchor
    file, factory = asked.data, asked.factory
    return Measurement(
        model=factory.name if factory else type(anchor).__name__,
        anchor=asked.anchor,
        data=str(file.path),
        examples=len(loaded.data.numbers),
        distance=options["distance"],
        temperature=options["temperature"],
        seed=request.seed,
        rows=[],
        notes=notes,
        provenance={
            "model_source": factory and factory.source,
            "data_fingerprint": loaded.data.fingerprint,
            "reading": dataclasses.asdict(file.reading)
            | {"split": file.split, "max_length": file.max_length, "mask_key": file.mask_key},
            "key": asked.key,
            **{name: options[name] for name in ("output_key", "per", "layer", "class_axis")},
            "dtype": str(placement(anchor)[0]),
            "device": asked.device,
            "versions": {name: version(name) for name in ("fsdbench", "torch", "numpy")},
        },
    )


def _estimates(
    request: Request,
    loaded: Loaded,
    method: Method,
    truths: dict[str, float],
    pass_seconds: float,
    say: Say,
) -> list[Row]:
    # `samples=None` already means every stored example.
    if method.options.get("samples") is not None:
        usual = _SAMPLES["example" if loaded.data.text is None else "text"]
        method = method.with_samples(request.samples or usual)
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

    def too_slow(words: str) -> list[Row]:
        advice = f"{words} To run it, name it with --estimators."
        return [stopped(row, Unsupported(advice)) for row in rows]

    limit = None if request.are_named else SECONDS
    if limit is not None and (seconds := _forecast(method, loaded, pass_seconds)) > limit:
        return too_slow(f"It would take about {math.ceil(seconds / 60)} min.")
    models, done = loaded.models, list[Row]()
    try:
        with _time_limit(limit and _GRACE * limit) as lift:
            try:
                estimator = method.estimator()
                summary = fit(
                    estimator, models.anchor, loaded.data.data, seed=request.seed, **loaded.options
                )
            except (Exception, SystemExit) as error:
                return [stopped(row, error) for row in rows]
            for row in rows:
                model = models.other(row.other)
                try:
                    # All checkpoints share one draw, as they share one coreset.
                    with torch.no_grad():
                        estimate = float(summary(model, draw=0))
                    if not math.isfinite(estimate):
                        raise FsdError(f"The estimate is {estimate}.")
                    done.append(dataclasses.replace(row, estimate=estimate, nbytes=summary.nbytes))
                except (Exception, SystemExit) as error:
                    done.append(stopped(row, error))
                lift()  # The limit is for a fit and one checkpoint.
    except _TooSlow:
        return too_slow("It was stopped after a minute.")
    finally:
        models.forget()
    return done


def _within_a_minute(method: Method, loaded: Loaded, pass_seconds: float) -> Method:
    """A coreset that is too slow gets fewer examples, which its label then shows."""
    size, seconds = method.options.get("size"), _forecast(method, loaded, pass_seconds)
    if (
        not isinstance(size, int)
        or seconds <= SECONDS
        or method.estimator_class.blind_to_activations
    ):
        return method
    fewer = {"size": int(min(size, len(loaded.data.numbers)) * SECONDS / seconds / _GRACE)}
    if fewer["size"] < _LEAST_EXAMPLES:
        return method
    return dataclasses.replace(
        method, options=method.options | fewer, written=method.written | fewer
    )


def _forecast(method: Method, loaded: Loaded, pass_seconds: float) -> float:
    """Seconds for a fit and a call, or 0 if unknown. `pass_seconds`: of one network on the data."""
    options, count = method.options, len(loaded.data.numbers)
    if "probes" in options:
        asked = options["probes"]
        passes = backward_passes(asked if isinstance(asked, int) else None, loaded.outputs)
        return 3 * pass_seconds * method.estimator_class.fit_cost * passes / _USUAL_OUTPUTS
    if not (kind := method.estimator_class).keeps_examples:
        return 0
    share = min(1, size / count) if isinstance(size := options.get("size"), int) else 1
    return (
        pass_seconds
        * share
        * loaded.data.padding
        * (_PASSES_TO_LINEARIZE if kind.blind_to_activations else _PASSES_TO_RUN)
    )


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[Callable[[], object]]:
    """Gives a function that lifts the limit. Only the main thread can have one."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def stop(*_: object) -> None:
        raise _TooSlow

    handler = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield lambda: signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
