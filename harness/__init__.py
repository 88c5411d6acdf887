"""The benchmark: networks, training, experiments, the job store and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsdbench.harness.runs.library import run_experiments
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that the command line starts without torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.runs.library"), name)


__all__ = ["run_experiments"]
