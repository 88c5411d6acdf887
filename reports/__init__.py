"""Scores, figures and the page, drawn from a result folder's tables. Needs no torch."""


class ReportError(Exception):
    """A folder that cannot be read or written. The message names the file and the cause."""
