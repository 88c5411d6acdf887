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
from importlib.metadata import version

import torch

from fsdbench.estimators import FsdError, Unsupported, fit
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.options import format_options
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.curvature.gauss_newton import backward_passes
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.measure.comparison import Comparison
from fsdbench.harness.options import MeasureOptions
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.terminal import warn
from fsdbench.reports.measurements import Estimate, Measurement, estimate_lines, truth_lines

SECONDS = 60.0
"""About how long an estimator may take, unless the user has named it."""
_GRACE = 1.25
_SAMPLES = {"example": 4000, "text": 64}
# What an estimator's rows cost, in passes of one network over them.
_PASSES_TO_RUN, _PASSES_TO_LINEARIZE = 3, 12
_LEAST_EXAMPLES = 8
_USUAL_OUTPUTS = 10  # For which estimators state the cost of a fit.


class _TooSlow(BaseException):
    """Like an interrupt, it passes through an estimator's own handlers."""


def run_measurement(
    options: MeasureOptions, methods: Sequence[Method], show: Callable[[str], None]
) -> Measurement:
    """Bad input raises `FsdError` before any estimator runs.

    `show` gets the lines of the results, as soon as each is known. Unless the user has named the
    estimators, those that take too long are left out.
    """
    notes: list[str] = []

    def note(remark: str) -> None:
        notes.append(remark)
        warn(remark)

    with full_precision():
        comparison = Comparison(options, options.others, note, split=options.split, merge=True)
        note(f"Measuring on {comparison.data.description}.")
        result, seconds = _described(options, comparison, notes), math.inf
        truths: dict[str, float] = {}
        for name in options.others:
            model, start = comparison.models.other(name), time.perf_counter()
            try:
                truths[name] = comparison.drift(model).mean
            except Exception as error:
                raise FsdError(f"No true FSD for {name}: {describe(error)}") from error
            seconds = min(seconds, (time.perf_counter() - start) / 2)
        if options.estimators is None:
            methods = [_within_a_minute(method, comparison, seconds) for method in methods]
        labels = [method.label for method in methods]
        for line in truth_lines(result, truths, labels):
            show(line)
        for method in methods:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                rows = _estimates(options, comparison, method, truths, seconds)
            cautions = (str(w.message) for w in caught if issubclass(w.category, UserWarning))
            for caution in dict.fromkeys(cautions):
                note(f"{method.label}: {caution}")
            for line in estimate_lines(rows, labels):
                show(line)
            result.rows.extend(rows)
    return result


def _described(options: MeasureOptions, comparison: Comparison, notes: list[str]) -> Measurement:
    """The measurement with its provenance, and no rows yet."""
    arguments, anchor, factory = comparison.arguments, comparison.models.anchor, comparison.factory
    return Measurement(
        model=factory.name if factory else type(anchor).__name__,
        anchor=options.anchor,
        data=str(options.data),
        examples=len(comparison.data.numbers),
        distance=arguments["distance"],
        temperature=options.temperature,
        seed=options.seed,
        rows=[],
        notes=notes,
        provenance={
            "model_source": factory and factory.source,
            "data_fingerprint": comparison.data.fingerprint,
            "reading": dataclasses.asdict(options.reading)
            | {name: getattr(options, name) for name in ("split", "max_length", "mask_key")},
            "key": options.key,
            **{name: arguments[name] for name in ("output_key", "per", "layer", "class_axis")},
            "dtype": str(placement(anchor)[0]),
            "device": options.device,
            "versions": {name: version(name) for name in ("fsdbench", "torch", "numpy")},
        },
    )


def _estimates(
    options: MeasureOptions,
    comparison: Comparison,
    method: Method,
    truths: dict[str, float],
    pass_seconds: float,
) -> list[Estimate]:
    # `samples=None` already means every stored example.
    if method.options.get("samples") is not None:
        usual = _SAMPLES["example" if comparison.data.text is None else "text"]
        method = method.with_samples(options.samples or usual)
    rows = [
        Estimate(name, method.name, method.label, format_options(method.options), truth)
        for name, truth in truths.items()
    ]
    shown: set[str] = set()

    def stopped(row: Estimate, error: BaseException) -> Estimate:
        if not isinstance(error, FsdError) and describe(error) not in shown:
            shown.add(describe(error))
            warn(traceback.format_exc().rstrip())
        status = "skipped" if isinstance(error, Unsupported) else "failed"
        return dataclasses.replace(row, status=status, message=" ".join(describe(error).split()))

    def too_slow(words: str) -> list[Estimate]:
        advice = f"{words} To run it, name it with --estimators."
        return [stopped(row, Unsupported(advice)) for row in rows]

    limit = SECONDS if options.estimators is None else None
    if limit is not None and (seconds := _forecast(method, comparison, pass_seconds)) > limit:
        return too_slow(f"It would take about {math.ceil(seconds / 60)} min.")
    models, done = comparison.models, list[Estimate]()
    try:
        with _time_limit(limit and _GRACE * limit) as lift:
            try:
                estimator = method.estimator()
                summary = fit(
                    estimator,
                    models.anchor,
                    comparison.data.data,
                    seed=options.seed,
                    **comparison.arguments,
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


def _within_a_minute(method: Method, comparison: Comparison, pass_seconds: float) -> Method:
    """A coreset that is too slow gets fewer examples, which its label then shows."""
    size, seconds = method.options.get("size"), _forecast(method, comparison, pass_seconds)
    kind = method.estimator_class
    can_shrink = kind.keeps_examples and not kind.blind_to_activations
    if seconds <= SECONDS or not can_shrink or not isinstance(size, int):
        return method
    fewer = {"size": int(min(size, len(comparison.data.numbers)) * SECONDS / seconds / _GRACE)}
    if fewer["size"] < _LEAST_EXAMPLES:
        return method
    return dataclasses.replace(
        method, options=method.options | fewer, written=method.written | fewer
    )


def _forecast(method: Method, comparison: Comparison, pass_seconds: float) -> float:
    """Seconds for a fit and a call, or 0 if unknown. `pass_seconds`: of one network on the data."""
    options, kind, data = method.options, method.estimator_class, comparison.data
    if "probes" in options:
        asked, outputs = options["probes"], math.prod(comparison.layout.output_shape)
        passes = backward_passes(asked if isinstance(asked, int) else None, outputs)
        return _PASSES_TO_RUN * pass_seconds * kind.fit_cost * passes / _USUAL_OUTPUTS
    count, size, samples, rows = len(data.numbers), options.get("size"), options.get("samples"), 0.0
    if kind.keeps_examples:
        stored = min(size, count) if isinstance(size, int) else count
        each = _PASSES_TO_LINEARIZE if kind.blind_to_activations else _PASSES_TO_RUN
        rows = stored * data.padding * each
    elif isinstance(samples, int):
        rows = samples * _PASSES_TO_RUN * kind.call_cost
    return pass_seconds * rows / count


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
