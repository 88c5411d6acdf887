"""The one error that reports raise."""


class ReportError(Exception):
    """A folder that cannot be read or written. The message names the file and the cause."""
