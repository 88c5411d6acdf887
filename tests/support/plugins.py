"""Plugin files for tests."""

TEMPLATE = """
import os
from dataclasses import dataclass

import torch

from fsdbench.estimators import Estimator, Unsupported, register

{preamble}

@register({name!r})
@dataclass(frozen=True)
class Plugin(Estimator):
    "The first rows."

    rows: int = {rows}

    def summarize(self, anchor, data, context):
        inputs = next(iter(data))[0][: self.rows]
        {summarize}
        return {{"inputs": inputs}}

    def estimate(self, state, anchor, model, context):
        value = context.distance(anchor(state["inputs"]), model(state["inputs"]))
        {estimate}
        return value
"""


def write_plugin(path, name="first-rows", rows=64, preamble="", summarize="", estimate=""):
    """A sound estimator, into which a line of code can be put at three places."""
    source = TEMPLATE.format(
        name=name, rows=rows, preamble=preamble, summarize=summarize, estimate=estimate
    )
    path.write_text(source, encoding="utf-8")
    return path
