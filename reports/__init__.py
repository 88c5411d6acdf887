"""Scores, figures and the page, drawn from a result folder's tables. Needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from fsdbench.reports.errors import ReportError

if TYPE_CHECKING:
    from fsdbench.reports.results import Results, open_results
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that the command line starts without pandas."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.results"), name)


__all__ = ["ReportError", "Results", "open_results"]
