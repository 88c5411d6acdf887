"""The user's texts as tasks for a pretrained model: predicting the next token, or a class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fsdbench.datasets import Task, TaskSequence
from fsdbench.datasets.given import given_tasks, next_token_task
from fsdbench.datasets.readers.conversion import convert_labels
from fsdbench.datasets.readers.texts import TOKEN_COLUMNS, Texts
from fsdbench.datasets.tasks import IGNORED
from fsdbench.datasets.tokenizing import Example, longest_input
from fsdbench.estimators import FsdError
from fsdbench.estimators.inputs.model_info import pad_id_of
from fsdbench.estimators.inputs.trials import same_outputs
from fsdbench.harness.models.data_files import (
    ALL_POSITIONS,
    DataFile,
    real_tokens,
    require_known_tokens,
    text_model_kind,
    try_on,
)
from fsdbench.harness.models.plain import PADDING, SECOND_TEXT, Logits

DEFAULT_LENGTH = 64


def text_tasks(
    files: Sequence[DataFile], name: str, network: Any, tokenizers: Sequence[Any]
) -> TaskSequence:
    """A task for each file. `name` is the network's."""
    limit, is_causal = longest_input(network), text_model_kind(network) == "causal"
    length = files[0].max_length or min(DEFAULT_LENGTH, limit)
    if length > limit:
        raise FsdError(f"{name} takes {limit} tokens at most. See --max-length.")
    if files[0].mask_key not in (None, ALL_POSITIONS):
        raise FsdError(f"In a run, --mask-key takes only {ALL_POSITIONS}: all tokens then count.")
    make = _next_tokens if is_causal else _classes
    tasks, remarks = zip(*(make(file, network, tokenizers, length) for file in files), strict=True)
    notes = [
        f"{file.path.name}: {' '.join(said)}" for file, said in zip(files, remarks, strict=True)
    ]
    if is_causal:
        width = max(task.inputs.shape[1] for task in tasks)
        tasks = tuple(_widened(task, width, pad_id_of(network)) for task in tasks)
    titles = [str(file.path) for file in files]
    data = given_tasks(files[0].path.stem, name, tasks, loss="cross-entropy", titles=titles)
    score: Any = "likelihood" if is_causal else "accuracy"
    return replace(data, notes=(*notes, *data.notes), distance="kl", score=score)


def _read(file: DataFile, network: Any) -> Texts:
    stored = file.texts(network)
    given = stored.examples[0].keys() if isinstance(stored.examples[0], dict) else set()
    if further := sorted(given - {*TOKEN_COLUMNS} | given & {"position_ids"}):
        raise FsdError(
            f"The experiments give a model just its tokens, and {file.path} has {further[0]!r} "
            "too. measure and drift take it."
        )
    return stored


def _next_tokens(
    file: DataFile, network: Any, tokenizers: Sequence[Any], length: int
) -> tuple[Task, list[str]]:
    stored = _read(file, network)
    if stored.classes is not None:
        raise FsdError("--target does not apply to a language model: its labels are its tokens.")
    first, end = stored.examples[0], next((one.eos_token_id for one in tokenizers), None)
    if isinstance(first, str):
        tokenizing = file.tokenizing(stored, network, tokenizers, None)
        rows = [one["input_ids"] for one in replace(tokenizing, whole=True)(stored).examples]
        require_known_tokens(file.path, rows, network)
    else:
        cut = None if isinstance(first, dict) else file.max_length
        found = file.tokens(stored, network, tokenizers, cut)[0]
        if found.has_answers or any(_has_prompt(one) for one in found.examples):
            task = _conversations(
                found.examples, file.mask_key == ALL_POSITIONS, pad_id_of(network)
            )
            return task, [f"{len(task.inputs):,} examples, each kept whole.", *found.notes]
        rows = [real_tokens(one) for one in found.examples]
    tokens = [token for row in rows for token in (row if end in (None, row[-1]) else [*row, end])]
    task = next_token_task(np.array(tokens), length)
    windows = f"Joined the examples, and cut {len(task.inputs):,} windows of {length} tokens."
    return task, [windows, *stored.notes]


def _has_prompt(example: Example) -> bool:
    """Whether its labels leave out real tokens, other than the first."""
    labels, ids = example.get("labels"), example["input_ids"]
    if not isinstance(labels, list) or len(labels) != len(ids):
        return False
    return IGNORED in real_tokens(example, "labels")[1:]


def _conversations(examples: list[Example], counts_all: bool, pad_id: int) -> Task:
    """A row for each, padded on the right, where a causal model does not see it."""
    rows = []
    for one in examples:
        ids = real_tokens(one)
        labels = ids if counts_all else real_tokens(one, "labels")
        if set(labels[1:]) - {IGNORED}:
            rows.append((ids[:-1], labels[1:]))
    width = max(len(ids) for ids, _ in rows)
    return Task(
        np.array([ids + [pad_id] * (width - len(ids)) for ids, _ in rows]),
        np.array([labels + [IGNORED] * (width - len(labels)) for _, labels in rows]),
    )


def _widened(task: Task, width: int, pad_id: int) -> Task:
    margins = (0, 0), (0, width - task.inputs.shape[1])
    pairs = (task.inputs, pad_id), (task.labels, IGNORED)
    return Task(*(np.pad(rows, margins, constant_values=filler) for rows, filler in pairs))


def _classes(
    file: DataFile, network: Any, tokenizers: Sequence[Any], length: int
) -> tuple[Task, list[str]]:
    stored = _read(file, network)
    are_ids = isinstance(stored.examples[0], dict)
    found = file.tokens(stored, network, tokenizers, None if are_ids else length)[0]
    # Of a text that was cut, the first piece.
    firsts = dict(zip(reversed(found.numbers), reversed(found.examples), strict=True))
    examples = [firsts[number] for number in stored.numbers if number in firsts]
    rows = [_with_segments(one) for one in examples]
    if max(map(len, rows)) > length:
        raise FsdError(
            f"{file.path} has examples of {max(map(len, rows))} tokens. See --max-length."
        )
    inputs = np.array([row + [PADDING] * (length - len(row)) for row in rows])
    _require_classifier(network, inputs)
    classes = stored.classes or [one.get("labels") for one in examples]
    if None in classes:
        raise FsdError(
            f"The experiments train the network. Name the labels in {file.path} with --target."
        )
    (labels,), _, _ = convert_labels(file.path, [_numbered(file, classes, network)], np.float64)
    note = f"{len(rows):,} examples, cut or padded to {length} tokens."
    return Task(inputs, labels), [note, *stored.notes]


def _with_segments(example: Example) -> list[int]:
    ids = real_tokens(example)
    types = (
        real_tokens(example, "token_type_ids") if "token_type_ids" in example else [0] * len(ids)
    )
    return [token + SECOND_TEXT * kind for token, kind in zip(ids, types, strict=True)]


def _require_classifier(network: Any, inputs: Any) -> None:
    """One class for each text, whose scores do not depend on the padding."""
    plain, name = Logits(network), type(network).__name__
    row = torch.tensor(inputs[[(inputs == PADDING).sum(1).argmax()]])
    try:
        padded, alone = (try_on(plain, one) for one in (row, row[row != PADDING][None]))
    except AttributeError:  # It has no logits.
        padded = alone = torch.zeros(0)
    if padded.ndim != 2 or network.config.problem_type not in (None, "single_label_classification"):
        raise FsdError(
            "On text, the experiments train causal language models and classifiers with one class "
            f"for a text, not a {name}. measure and drift take it."
        )
    if not same_outputs(alone, padded):
        raise FsdError(
            f"Padding changes the outputs of this {name}, and the experiments must pad. Does its "
            "config.json lack pad_token_id? measure and drift take it."
        )


def _numbered(file: DataFile, classes: list[Any], network: Any) -> Any:
    """Names must be the model's own, since it has its numbers already."""
    numbers = {name.lower(): number for number, name in network.config.id2label.items()}
    numbers |= {str(number): number for number in network.config.id2label}
    names = [str(one).strip().lower().removesuffix(".0") for one in classes]
    if unknown := [name for name in names if name not in numbers]:
        raise FsdError(f"{file.path}: {FsdError.unknown('class', unknown[0], numbers)}")
    return np.array([numbers[name] for name in names])
