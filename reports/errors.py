"""Reports raise `FsdError`. The harness still imports it under this name."""

from fsdbench.estimators.basics.errors import FsdError

ReportError = FsdError
