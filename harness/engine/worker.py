"""Running one job, under the same conditions in any process."""

import pickle
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import torch
from loky.backend.reduction import dumps
from threadpoolctl import threadpool_limits

from fsdbench.estimators import FarOffWarning, FsdError, NotFiniteWarning, Unsupported
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.plugins import load_plugin, loaded_source
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.store import JobStore

PluginSources: TypeAlias = Mapping[Path, bytes | None]


def plugin_sources(paths: Iterable[Path]) -> PluginSources:
    """As this process loaded them. An edit during a run must not reach its jobs."""
    return {path: loaded_source(path) for path in paths}


def load_sources(plugins: PluginSources) -> None:
    for path, source in plugins.items():
        load_plugin(path, source=source)


THREADS = 1
"""Sums round differently on several threads, and timings vary more. Jobs fill the cores instead."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["done", "skipped", "failed"]
    message: str = ""
    traceback: str = ""
    hardware: dict[str, object] | None = None
    """Where the job ran, if that was another machine."""
    was_stored: bool = field(default=False, compare=False)
    """An earlier run did the job."""


def run_job(job: Job, store: JobStore) -> Outcome:
    """A failure is never stored, so that the next run tries again."""
    try:
        with fixed_conditions(), showing(None), warnings.catch_warnings():
            # Experiments try small budgets and large rates on purpose, and report what follows.
            for category in (FarOffWarning, NotFiniteWarning):
                warnings.simplefilter("ignore", category)
            store.write(job, job.resume(store.checkpoint(job), *map(store.read, job.needs())))
    except Unsupported as refusal:
        with suppress(FsdError, OSError):  # It only saves the next run a little time.
            store.write_refusal(job, str(refusal))
        return Outcome("skipped", str(refusal))
    except (Exception, SystemExit) as error:
        details = "" if isinstance(error, FsdError) else traceback.format_exc()
        return Outcome("failed", describe(error), details)
    return Outcome("done")


def pack(jobs: Iterable[Job]) -> bytes:
    """Pickles the jobs for `run_packed`. They share one copy of their data."""
    return bytes(dumps({job.key: job for job in jobs}))


def run_packed(key: str, packed: bytes, store: JobStore, plugins: PluginSources) -> Outcome:
    """`run_job` in another process, which needs the plugins before it can unpack a job."""
    try:
        load_sources(plugins)
        job = pickle.loads(packed)[key]
    except (Exception, SystemExit) as error:
        return Outcome("failed", f"A worker cannot load it: {describe(error)}")
    return run_job(job, store)


@contextmanager
def fixed_conditions() -> Iterator[None]:
    """These also undo what a plugin may do to torch's global settings, for the next job's sake."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(THREADS)
    torch.set_default_dtype(torch.float32)
    # Adam's averages for dead units decay to subnormal numbers, which slow a CPU severalfold.
    torch.set_flush_denormal(True)
    try:
        with (
            threadpool_limits(THREADS),
            private_randomness(0),
            torch.enable_grad(),
            full_precision(),
        ):
            # By default, a GPU's convolutions vary from run to run.
            cudnn = torch.backends.cudnn
            cudnn.enabled, cudnn.benchmark, cudnn.deterministic = True, False, True
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
