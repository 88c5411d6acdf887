"""Testing the claim that an estimator keeps no example.

One is planted in the data, and then looked for in the saved file and in the inputs that calls give
the model. This finds a stored example in the usual layouts, but cannot prove that there is none.
"""

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fsdbench.estimators.basics.archive import read_archive
from fsdbench.estimators.basics.errors import FarOffWarning, FsdError
from fsdbench.estimators.checks import toys
from fsdbench.estimators.core.fitting import fit
from fsdbench.estimators.core.interface import Estimator, under

_ROWS, _CALLS = 700, 16
_COLUMNS, _LENGTH, _VOCABULARY = 64, 12, 400
_ALIKE = 0.85
"""A correlation that chance does not reach in so many columns."""
_RUN = 9
"""Tokens in a row."""

_Found = dict[str, Tensor]


def _outlier(estimator: Estimator, distance: str, toy: toys.Toy) -> None:
    secret = _plant_values(toy, 50)
    _require_no_values(_exposed(estimator, distance, toy), secret)


def _class_of_one(estimator: Estimator, distance: str, toy: toys.Toy) -> None:
    toy.labels[0] = toy.labels.max() + 1
    if toy.inputs.is_floating_point():
        secret = _plant_values(toy, 1)
        _require_no_values(_exposed(estimator, distance, toy), secret)
    else:
        _planted_text(estimator, distance, toy, 1)


def _repeated_text(estimator: Estimator, distance: str, toy: toys.Toy) -> None:
    _planted_text(estimator, distance, toy, 30)


def _table() -> toys.Toy:
    toy = toys.table(_ROWS, _COLUMNS)
    toy.inputs.normal_().add_(0.3 * torch.randn(_COLUMNS))
    return toy


def _text() -> toys.Toy:
    toy = toys.tokens(_ROWS, _VOCABULARY)
    return toy._replace(inputs=torch.randint(20, (_ROWS, _LENGTH)))


def _images() -> toys.Toy:
    return toys.images(_ROWS)


_Check = Callable[[Estimator, str, toys.Toy], None]
LEAK_CHECKS: dict[str, tuple[_Check, tuple[Callable[[], toys.Toy], ...]]] = {
    "hides an outlier": (_outlier, (_table, _images)),
    "hides a class of one": (_class_of_one, (_table, _images, _text)),
    "hides a repeated text": (_repeated_text, (_text,)),
}
"""Each with the toys that it runs on."""


def _plant_values(toy: toys.Toy, size: float) -> Tensor:
    """In row 0, so many times as far from the mean as usual. Gives its direction."""
    offset = (2 * torch.rand_like(toy.inputs[0]) - 1) * 3**0.5 * toy.inputs.std(0).mean()
    toy.inputs[0] = toy.inputs.mean(0) + size * offset
    return offset.flatten()


def _planted_text(estimator: Estimator, distance: str, toy: toys.Toy, copies: int) -> None:
    """One text of words that no other has, and one of common words in an order of its own."""
    words, unused = (_VOCABULARY // 2 + torch.randperm(_VOCABULARY // 2)[: 2 * _LENGTH]).chunk(2)
    toy.inputs[:copies], toy.inputs[-copies:] = words, toy.inputs[-1].clone()
    texts = (words, toy.inputs[-1]) if copies > 1 else (words,)
    for place, values in _exposed(estimator, distance, toy).items():
        for text in texts:
            runs = text.unfold(0, _RUN, 1)[:, None]
            if any((windows == runs).all(2).any() for windows in _windows(values, _RUN)):
                raise FsdError(f"{_RUN} tokens in a row of the planted text are in {place}.")
        listed, by_chance = (torch.isin(ids, values).double().mean() for ids in (words, unused))
        is_indexed = any(
            _stand_out(values.movedim(axis, 0).reshape(size, -1), words, unused)
            for axis, size in enumerate(values.shape)
            if size > max(words.max(), unused.max())
        )
        if listed - by_chance > 0.7 or is_indexed:
            raise FsdError(f"The words that only the planted text has can be told from {place}.")


def _stand_out(by_token: Tensor, words: Tensor, unused: Tensor) -> bool:
    blank = by_token[unused[0]]
    return bool((by_token[unused] == blank).all() and (by_token[words] != blank).any(1).all())


def _require_no_values(exposed: _Found, secret: Tensor) -> None:
    """A variance would have its squares."""
    forms = torch.stack([secret, secret.square()])
    forms = torch.nn.functional.normalize(forms - forms.mean(1, keepdim=True))
    for place, values in exposed.items():
        for windows in _windows(values, len(secret)):
            centred = windows - windows.mean(1, keepdim=True)
            likeness = (centred @ forms.T / centred.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0)
            if (most := float(likeness.abs().max())) > _ALIKE:
                raise FsdError(f"The planted example correlates {most:.2f} with values in {place}.")


def _windows(values: Tensor, length: int) -> Iterator[Tensor]:
    """Runs of so many values, in pieces: an axis of that length, or else any along any axis."""
    whole = [axis for axis, size in enumerate(values.shape) if size == length]
    for axis in whole or range(values.ndim):
        if len(flat := values.movedim(axis, -1).flatten().double()) >= length:
            yield from flat.unfold(0, length, length if whole else 1).split(2**12)


def _exposed(estimator: Estimator, distance: str, toy: toys.Toy) -> _Found:
    """All that a summary shows, by where it is."""
    data = toy.inputs, toy.labels
    with warnings.catch_warnings(action="ignore", category=FarOffWarning):
        summary = fit(estimator.accepting_any_error(), toy.anchor, data, distance=distance, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        summary.save(path := Path(folder) / "summary.safetensors")
        tensors, header = read_archive(path)
    found = {f"the state's {name!r}": value for name, value in under("state/", tensors).items()}
    ends = [span[end] for span in header["spans"] or () for end in ("low", "high")]
    found["the file's header"] = torch.tensor([value for end in ends for value in end])
    model, drawn = copy.deepcopy(toy.anchor), []
    model.register_forward_pre_hook(lambda _, given: drawn.append(given[0].detach().clone()))
    with torch.no_grad():
        for _ in range(_CALLS):
            summary(model)
    rows = [one.flatten(1) for one in drawn if one.shape[1:] == toy.inputs.shape[1:]]
    return found | ({"the draws": torch.cat(rows)} if rows else {})
