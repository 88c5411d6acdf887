"""The writer is in `estimators.basics.files`. The harness still imports it from here."""

from fsdbench.estimators.basics.files import replace_together

__all__ = ["replace_together"]
