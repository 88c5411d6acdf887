"""A long text as examples of one length, each of whose tokens has the next as its label."""

from fsdbench.datasets.given import Task
from fsdbench.datasets.readers.reading import Array


def next_token_task(tokens: Array, length: int) -> Task:
    """A long text as windows of one length, in which each token has the next as its label.

    The windows do not overlap. Tokens that do not fill a last one are left out.
    """
    used = max(0, len(tokens) - 1) // length * length
    return Task(tokens[:used].reshape(-1, length), tokens[1 : used + 1].reshape(-1, length))
