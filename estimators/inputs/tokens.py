"""Between token ids and the rows that a view of a network takes, which may hold a mask too."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.inputs.selection import ATTENTION_MASK, COUNTED, Part, View, join, split

_FOLLOWED = 2
"""In a pattern: a position counts if a real token follows it, as where it predicts a label."""


@dataclass(frozen=True)
class TokenRows:
    """The ids are `input_ids`, or else the first input. With no mask, negative ids are padding."""

    parts: tuple[Part, ...] | None

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        return cls(network.selection.parts if isinstance(network, View) else None)

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The ids, and where they are no padding."""
        inputs = self._inputs(rows)
        ids = inputs[self._place]
        if ids.ndim != 2 or any(x.is_floating_point() or x.shape != ids.shape for x in inputs):
            raise Unsupported("It needs sequences of token ids. For real numbers, use mixture.")
        named = dict(zip((part.name for part in self.parts or ()), inputs, strict=False))
        mask = named.get(ATTENTION_MASK, named.get(COUNTED))
        is_real = ids >= 0 if mask is None else mask != 0
        if (is_real[:, 1:] > is_real[:, :-1]).any():
            raise Unsupported(
                "It needs any padding at the end of a sequence, and cannot leave out other "
                "positions. Use coreset."
            )
        return ids.long(), is_real

    def pattern(self, batches: Iterable[Tensor], longest: int) -> Tensor:
        """(inputs, 2, length): each input's value at a padded place, and at a real one.

        The further inputs, such as masks and positions, must follow from these alone. So must the
        positions that count, which may also be those that a real token follows. Nothing is
        kept of the ids but the padding's, or of real places beyond the `longest` that is drawn.
        """
        bounds = None
        for rows in batches:
            values, is_real = torch.stack(self._inputs(rows)).long(), self.read(rows)[1]
            if self._counts and torch.equal(values[-1] != 0, _followed(is_real)):
                values[-1] = _FOLLOWED * is_real
            counts, most = torch.stack([~is_real, is_real]), torch.iinfo(torch.int32).max
            signed = torch.stack([values, -values])[:, :, None].where(counts, -most).amax(3)
            bounds = signed if bounds is None else bounds.maximum(signed)
        assert bounds is not None
        high, low = bounds[0], -bounds[1]
        for place, part in enumerate(self.parts or ()):
            if place != self._place and (high[place] > low[place]).any():
                remedy = (
                    " To count all tokens, pass mask_key='attention_mask', or --mask-key none."
                    if part.name == COUNTED
                    else ""
                )
                raise Unsupported(
                    f"It makes up token ids, and cannot make up {part.name or 'a second input'}, "
                    f"which differs between examples. Use coreset.{remedy}"
                )
        pattern = torch.where(high >= low, high, 0).int()
        pattern[:, 1, longest:] = pattern[self._place, 1] = 0
        paddings = pattern[self._place, 0][(high >= low)[self._place, 0]]
        pattern[self._place, 0] = paddings.min() if len(paddings) else 0
        return pattern

    def write(self, ids: Tensor, is_real: Tensor, pattern: Tensor) -> Tensor:
        """Rows for the network."""
        inputs: list[Tensor] = [real.where(is_real, padded) for padded, real in pattern.long()]
        inputs[self._place] = ids.where(is_real, inputs[self._place])
        if self._counts:
            inputs[-1] = inputs[-1].where(inputs[-1] != _FOLLOWED, _followed(is_real))
        if self.parts is None:
            return inputs[0]
        typed = zip(inputs, self.parts, strict=True)
        return join([values.to(getattr(torch, part.dtype)) for values, part in typed])

    @property
    def _counts(self) -> bool:
        return self.parts is not None and self.parts[-1].name == COUNTED

    @property
    def _place(self) -> int:
        names = [part.name for part in self.parts or ()]
        return names.index("input_ids") if "input_ids" in names else 0

    def _inputs(self, rows: Tensor) -> list[Tensor]:
        return [rows] if self.parts is None else list(split(rows, self.parts, torch.float32))


def _followed(is_real: Tensor) -> Tensor:
    return nn.functional.pad(is_real[:, 1:], (0, 1))
