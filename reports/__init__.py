"""Scores, figures and the page, drawn from a result folder's tables. Needs no torch."""


class ReportError(Exception):
    """A result folder that cannot be read. The message names the file and the cause."""
