"""The user's texts as tasks for a pretrained model: predicting the next token, or a class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fsdbench.datasets import Task, TaskSequence
from fsdbench.datasets.given import given_tasks
from fsdbench.datasets.readers.labels import convert_labels
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.texts import Texts, read_texts
from fsdbench.datasets.windows import next_token_task
from fsdbench.estimators import FsdError
from fsdbench.estimators.inputs.conventions import is_causal
from fsdbench.harness.models.sequences import PADDING, longest_input, token_rows

DEFAULT_LENGTH = 64


def text_tasks(
    paths: Sequence[Path],
    reading: ReadOptions,
    name: str,
    network: nn.Module,
    tokenizer: Any,
    max_length: int | None,
) -> TaskSequence:
    """A task for each file. `name` is the network's."""
    length = max_length or min(DEFAULT_LENGTH, longest_input(network))
    if length > longest_input(network):
        raise FsdError(f"{name} takes {longest_input(network)} tokens at most. See --max-length.")
    make = _next_tokens if is_causal(network) else _classes
    tasks, notes = [], []
    for path in paths:
        stored = read_texts(path, reading)
        task, remarks = make(path, stored, network, tokenizer, length)
        tasks.append(task)
        notes.append(f"{path.name}: {' '.join([*remarks, *stored.notes])}")
    titles = [str(path) for path in paths]
    data = given_tasks(paths[0].stem, name, tasks, loss="cross-entropy", titles=titles)
    score: Any = "likelihood" if is_causal(network) else "accuracy"
    return replace(data, notes=(*notes, *data.notes), distance="kl", score=score)


def _next_tokens(
    path: Path, stored: Texts, network: nn.Module, tokenizer: Any, length: int
) -> tuple[Task, list[str]]:
    if stored.classes is not None:
        raise FsdError("--target does not apply to a language model: its labels are its tokens.")
    end = getattr(tokenizer, "eos_token_id", None)
    tokens: list[int] = []
    for row in token_rows(path, stored, network, tokenizer):
        tokens += row if end in (None, row[-1]) else [*row, end]
    task = next_token_task(np.array(tokens), length)
    return task, [f"Joined the examples, and cut {len(task.inputs):,} windows of {length} tokens."]


def _classes(
    path: Path, stored: Texts, network: nn.Module, tokenizer: Any, length: int
) -> tuple[Task, list[str]]:
    if not type(network).__name__.endswith("ForSequenceClassification"):
        raise FsdError(
            "On text, the experiments train causal language models and sequence classifiers, not "
            f"a {type(network).__name__}. measure and drift take it."
        )
    if (classes := stored.classes or stored.tokens.get("labels")) is None:
        raise FsdError(
            f"The experiments train the network. Name the labels in {path} with --target."
        )
    rows = token_rows(path, stored, network, tokenizer, length)
    if max(map(len, rows)) > length:
        raise FsdError(f"{path} has examples of {max(map(len, rows))} tokens. See --max-length.")
    inputs = np.array([row + [PADDING] * (length - len(row)) for row in rows])
    (labels,), _, _ = convert_labels(path, [_numbered(path, classes, network)], np.float64)
    return Task(inputs, labels), [f"{len(rows):,} examples, cut or padded to {length} tokens."]


def _numbered(path: Path, classes: list[Any], network: Any) -> Any:
    """Names must be the model's own, since it has its numbers already."""
    numbers = {name.lower(): number for number, name in network.config.id2label.items()}
    numbers |= {str(number): number for number in network.config.id2label}
    names = [str(one).strip().lower().removesuffix(".0") for one in classes]
    if unknown := [name for name in names if name not in numbers]:
        raise FsdError(f"{path}: {FsdError.unknown('class', unknown[0], numbers)}")
    return np.array([numbers[name] for name in names])
