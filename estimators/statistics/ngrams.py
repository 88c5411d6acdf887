"""Counts of n-grams within a budget, and sequences drawn from them.

Each token of the data is counted once, under the longest context with which it is frequent and
occurs in ten examples. Where a context has tokens that were left to a shorter one, it counts them
as an *escape*. A draw starts at the longest context and moves to the next shorter at each escape.
So, in contexts that are distributed as the data's, every token is as frequent as in the data,
however few n-grams are kept.

For each length k of context, the state has:

    k/contexts    (c,)    sorted hashes of the class and the k tokens before
    k/ends        (c,)    where each context's entries end
    k/tokens      (e,)    a token's number, or −1 for the escape
    k/counts      (e,)
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES, holders
from fsdbench.estimators.core.interface import Context, State, under

_ESCAPE = _BEFORE_START = -1
_MULTIPLIER = 6364136223846793005  # Odd, so that a step of the hash loses nothing.


def count_ngrams(
    tokens: Tensor, counted: Tensor, classes: Tensor, order: int, min_count: int, budget: int
) -> State:
    """The least threshold that fits the budget decides what is frequent. Single tokens always stay.

    Args:
        tokens: (rows, length), numbered from 0. No row may repeat another.
        counted: Which of them count.
        classes: A number for each row.
        order: The most tokens in an n-gram.
        min_count: The least threshold.
        budget: In bytes.
    """
    wanted, size = tokens[counted], int(tokens.max()) + 1
    levels = []
    for hashes in _hashes(tokens, classes, order):
        contexts, numbers = hashes[counted].unique(return_inverse=True)
        grams, places = (numbers * size + wanted).unique(return_inverse=True)
        is_shared = holders(places, counted.nonzero()[:, 0], len(grams)) >= MIN_EXAMPLES
        levels.append((contexts, grams, places, is_shared))

    def tables(threshold: int) -> State:
        state, is_left = State(), torch.ones_like(wanted, dtype=torch.bool)
        for k, (contexts, grams, places, is_shared) in reversed(list(enumerate(levels))):
            counts = places[is_left].bincount(minlength=len(grams))
            is_kept = (counts >= threshold) & is_shared if k else counts > 0
            table = _table(contexts, grams // size, grams % size, counts, is_kept)
            state |= {f"{k}/{name}": tensor for name, tensor in table.items()}
            is_left &= ~is_kept[places]
        return state

    def fits(threshold: int) -> bool:
        return sum(tensor.nbytes for tensor in tables(threshold).values()) <= budget

    if fits(min_count):
        return tables(min_count)
    return tables(min_count + bisect_left(range(min_count, len(wanted) + 1), True, key=fits))


def draw_ngrams(state: State, classes: Tensor, length: int, context: Context) -> Tensor:
    """(rows, length): a sequence of token numbers for each of these classes."""
    order = sum(name.endswith("/contexts") for name in state)
    tables = [under(f"{k}/", state) for k in range(order)]
    totals = [table["counts"].long().cumsum(0) for table in tables]
    tokens = torch.zeros(len(classes), length, dtype=torch.int64, device=classes.device)
    for place in range(length):
        recent = tokens[:, max(0, place + 1 - order) : place + 1]
        drawn = torch.full_like(classes, _ESCAPE)
        for table, total, hashes in zip(
            tables, totals, _hashes(recent, classes, order), strict=True
        ):
            if len(total):  # Longer contexts come later, and overrule unless they escape.
                found = _draw(table, total, hashes[:, -1].contiguous(), context)
                drawn = found.where(found != _ESCAPE, drawn)
        tokens[:, place] = drawn
    return tokens


def frequent_tokens(texts: Iterable[list[int]]) -> tuple[Tensor, Tensor, int]:
    """Those that ten different texts have, how often they occur, and how many tokens there are.

    A text that is repeated counts once.
    """
    seen, counts, having = set[int](), Counter[int](), Counter[int]()
    for text in texts:
        if (name := hash(tuple(text))) not in seen:
            seen.add(name)
            counts.update(text)
            having.update(set(text))
    ids = sorted(token for token, count in having.items() if count >= MIN_EXAMPLES)
    found = torch.tensor([ids, [counts[token] for token in ids]], dtype=torch.int64)
    return found[0], found[1], counts.total()


def narrowest(numbers: Tensor) -> Tensor:
    """In the smallest signed type that holds them."""
    most = int(numbers.abs().max()) if numbers.numel() else 0
    kinds = (torch.int8, torch.int16, torch.int32, torch.int64)
    return numbers.to(next(kind for kind in kinds if most <= torch.iinfo(kind).max))


def _hashes(tokens: Tensor, classes: Tensor, order: int) -> Iterator[Tensor]:
    """For contexts of 0, 1, ... tokens: a hash at each place. The products may wrap around."""
    hashes = classes[:, None].expand_as(tokens)
    for k in range(order):
        if k:
            before = torch.nn.functional.pad(tokens, (k, 0), value=_BEFORE_START)[:, :-k]
            hashes = (hashes + 1) * _MULTIPLIER + before
        yield hashes


def _table(contexts: Tensor, owners: Tensor, tokens: Tensor, counts: Tensor, kept: Tensor) -> State:
    """The middle three have an entry for each n-gram, and `owners` points into `contexts`."""
    used = owners[kept].unique()
    escapes = torch.zeros_like(contexts).index_add_(0, owners[~kept], counts[~kept])[used]
    escaping = used[escapes > 0]
    owners, order = torch.cat([owners[kept], escaping]).sort(stable=True)
    return {
        "contexts": contexts[used],
        "ends": narrowest(torch.searchsorted(owners, used, right=True)),
        "tokens": narrowest(torch.cat([tokens[kept], torch.full_like(escaping, _ESCAPE)])[order]),
        "counts": narrowest(torch.cat([counts[kept], escapes[escapes > 0]])[order]),
    }


def _draw(table: State, total: Tensor, hashes: Tensor, context: Context) -> Tensor:
    """A token for each context. One that the table lacks escapes."""
    at = torch.searchsorted(table["contexts"][:-1], hashes)
    stop, start = (total[table["ends"][places].long() - 1] for places in (at, at - 1))
    start = start.where(at > 0, 0)
    noise = torch.randint(2**62, at.shape, generator=context.generator, device=at.device)
    entries = torch.searchsorted(total, start + noise % (stop - start), right=True)
    return table["tokens"][entries].long().where(table["contexts"][at] == hashes, _ESCAPE)
