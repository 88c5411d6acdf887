"""From texts, conversations and pairs to a language model's examples, by its own tokenizer."""

import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal, TypeAlias

from jinja2 import TemplateError

from fsdbench.datasets.readers.interface import ReadOptions
from fsdbench.datasets.readers.texts import Chat, Pair, Texts, read_texts, texts_of
from fsdbench.datasets.tasks import IGNORED
from fsdbench.estimators import FsdError

Example: TypeAlias = dict[str, Any]
ModelKind: TypeAlias = Literal["causal", "encoder", "encoder-decoder"]

TEXT_LENGTH = 512
"""Tokens in an example of plain text, unless the caller or the model asks for another number."""
_UNLIMITED = 10**9
_STAND_IN = "\ue000"  # A character for private use, with which no answer begins or ends.


def tokenized(
    source: str | os.PathLike[str] | Iterable[Any],
    tokenizer: Any,
    model: Any = None,
    *,
    max_length: int | None = None,
    **options: Any,
) -> list[Example]:
    """Texts, conversations or pairs of texts as data for `fit`, `drift` and `true_fsd`.

    Conversations go through the tokenizer's chat template, and only the answers get labels.

    Args:
        source: A file that `fsdbench drift` reads, or a list or `Dataset` of its records.
        tokenizer: The model's own, from transformers.
        model: Says what a pair of texts is for, and how many tokens fit. None: a causal model.
            A sentence encoder prepares the texts itself.
        max_length: The most tokens in an example. None: the model's limit, and 512 for plain text.
        **options: The flags for reading a file, such as `array="review"`.
    """
    reading = ReadOptions(**options)
    if isinstance(source, str | os.PathLike):
        stored = read_texts(Path(source).expanduser(), reading)
    else:
        stored = texts_of(source, reading)
    if hasattr(model, "default_prompt_name"):
        if max_length is not None or not all(isinstance(one, str) for one in stored.examples):
            raise FsdError("A sentence encoder takes single texts, and cuts at its max_seq_length.")
        return sentence_batches(model, stored.examples)
    kind, limit = "causal" if model is None else kind_of(model), longest_input(model, tokenizer)
    return Tokenizing(tokenizer, kind, limit, max_length, bool(reading.columns))(stored).examples


def sentence_batches(encoder: Any, texts: Sequence[Any]) -> list[Example]:
    """The texts in batches, prepared as the encoder's `encode` does, with its default prompt."""
    prompt, starts = encoder.prompts.get(encoder.default_prompt_name), range(0, len(texts), 64)
    return [dict(encoder.preprocess(texts[at : at + 64], prompt=prompt)) for at in starts]


def kind_of(model: Any) -> ModelKind:
    if not model.can_generate():
        return "encoder"
    return "encoder-decoder" if model.config.is_encoder_decoder else "causal"


def longest_input(model: Any, tokenizer: Any = None) -> int:
    """The most tokens that the model takes.

    For an encoder, which may reserve positions, the tokenizer's limit counts too.
    """
    config = model and model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or _UNLIMITED
    limit = limit if limit > 0 else _UNLIMITED
    is_tighter = tokenizer is not None and (model is None or kind_of(model) != "causal")
    return int(min(limit, tokenizer.model_max_length) if is_tighter else limit)


@dataclass
class Tokenized:
    examples: list[Example] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    """For each example, its source's number in the file. The pieces of a long one share that."""
    notes: list[str] = field(default_factory=list)
    has_answers: bool = False
    """Whether the labels mark the answers, for a causal model."""


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: Any
    kind: ModelKind
    limit: int
    """The most tokens that the model takes."""
    max_length: int | None = None
    has_named_columns: bool = False
    """Whether the user chose a pair's columns, which are then two inputs to an encoder."""
    whole: bool = False
    """Whether plain texts stay uncut, for a caller that joins them."""

    def __call__(self, stored: Texts) -> Tokenized:
        if self.max_length is not None and self.max_length > self.limit:
            raise FsdError(f"The model takes {self.limit} tokens at most. See --max-length.")
        found, events = Tokenized(notes=list(stored.notes)), Counter[str]()
        for number, source in zip(stored.numbers, stored.examples, strict=True):
            try:
                pieces = list(self._examples(source, events))
            except FsdError as error:
                raise FsdError(f"Example {number} (counting from 0) {error}") from error
            found.examples += pieces
            found.numbers += [number] * len(pieces)
            if len(pieces) != 1:
                events["were cut into pieces" if pieces else "have no token that counts"] += 1
        if not found.examples:
            raise FsdError("No example has a token that counts. Has any conversation an answer?")
        is_made = not isinstance(stored.examples[0], dict)
        found.has_answers = is_made and "shift_labels" in found.examples[0]
        if found.has_answers:
            found.notes.append("The answers' tokens count (--mask-key).")
        found.notes += [f"{count:,} of the examples {what}." for what, count in events.items()]
        return found

    def _examples(self, source: Any, events: Counter[str]) -> Iterable[Example]:
        if isinstance(source, dict):
            return [self._given(source)]
        if self.tokenizer is None:
            raise FsdError("is text, but no model has a tokenizer in its folder.")
        if self.kind == "encoder-decoder":
            return [self._translation(source, events)]
        if isinstance(source, str):
            return self._text(source)
        is_two_inputs = self.kind == "encoder" and self.has_named_columns
        if isinstance(source, Pair) and is_two_inputs:
            source = source._replace(is_answer=False)
        if isinstance(source, Pair) and source.is_answer and self.tokenizer.chat_template:
            turns = {"system": source.system, "user": source.first, "assistant": source.second}
            source = Chat([{"role": r, "content": t} for r, t in turns.items() if t is not None])
        if isinstance(source, Chat):
            return self._pieces(*self._conversation(source))
        if self.kind == "encoder":
            return [self._cut(events, source.first, source.second)]
        if not source.is_answer:
            raise FsdError(
                "has two texts, and neither answers the other. Name one with --array, or a prompt "
                "and its completion with --columns."
            )
        return self._pieces(*self._completion(source))

    def _given(self, source: Example) -> Example:
        if self.max_length is not None:
            raise FsdError("has token ids, and --max-length cuts only texts.")
        if len(source["input_ids"]) > self.limit:
            raise FsdError(f"is too long: the model takes {self.limit} tokens at most. Cut it.")
        marks = source.get("completion_mask") or source.get("assistant_masks")
        if marks is None or "labels" in source or self.kind != "causal":
            return source
        return source | _labelled(source["input_ids"], marks)

    def _text(self, text: str) -> Iterator[Example]:
        """A long text goes on in further examples, so that nothing of it is lost."""
        (start, end), ids = self._specials, self._ids(text)
        ids = ids[len(start) :] if ids[: len(start)] == start else ids
        ids = ids[: -len(end)] if end and ids[-len(end) :] == end else ids
        length = self.max_length or min(TEXT_LENGTH, self.limit, self.tokenizer.model_max_length)
        length = _UNLIMITED if self.whole else length
        if (room := length - len(start + end)) < 1:
            raise FsdError(f"does not fit: --max-length {length} leaves room for no text.")
        for first in range(0, len(ids), room):
            yield {"input_ids": start + ids[first : first + room] + end}

    def _translation(self, source: Any, events: Counter[str]) -> Example:
        if isinstance(source, Chat):
            roles = [message["role"] for message in source.messages]
            if roles in (["user", "assistant"], ["system", "user", "assistant"]):
                *asked, answer = (message["content"] for message in source.messages)
                source = Pair("\n\n".join(asked), answer, True)
        if not isinstance(source, Pair) or not source.is_answer:
            raise FsdError(
                "is not one text and its target, which an encoder-decoder needs. Name their "
                "columns with --columns, or give token ids a column labels."
            )
        prompt = "\n\n".join(filter(None, [source.system, source.first]))
        labels = self._cut(events, text_target=source.second)["input_ids"]
        return self._cut(events, prompt) | {"labels": labels}

    def _cut(self, events: Counter[str], *texts: str, **target: str) -> Example:
        """A pair has no meaningful pieces, so the tokenizer shortens it as it would in use."""
        found = self.tokenizer(*texts, **target, verbose=False)
        if len(found["input_ids"]) > (length := self.max_length or self.limit):
            events[f"were shortened to {length} tokens"] += 1
            found = self.tokenizer(*texts, **target, truncation=True, max_length=length)
        return dict(found)

    def _completion(self, pair: Pair) -> tuple[list[int], list[bool]]:
        """For a tokenizer without a template: the two texts joined, and the end-of-text token."""
        prompt = "\n\n".join(filter(None, [pair.system, pair.first]))
        text, (start, _) = prompt + pair.second, self._specials
        ids, (answer,) = self._located(text, [(len(prompt), len(text))])
        marks = [place in answer for place in range(len(ids))]
        if ids[: len(start)] != start:
            ids, marks = start + ids, [False] * len(start) + marks
        end = self.tokenizer.eos_token_id
        return (ids, marks) if end is None or ids[-1:] == [end] else ([*ids, end], [*marks, True])

    def _conversation(self, chat: Chat) -> tuple[list[int], list[bool]]:
        """The ids, and which of them the assistant writes."""
        if not self.tokenizer.chat_template:
            raise FsdError(
                "is a conversation, and the tokenizer has no chat template. Save one that has "
                "with either model."
            )
        chat = self._as_the_template_takes(chat)
        text = self._rendered(chat, chat.messages)
        turns = [n for n, one in enumerate(chat.messages) if one["role"] == "assistant"]
        turns = [turn for turn in turns if chat.messages[turn].get("weight") != 0]
        spans = (self._span(chat, turn, text) for turn in turns if turn >= chat.start)
        ids, answers = self._located(text, [span for span in spans if span is not None])
        if answers and (marked := self._marked(chat, ids)):
            # The template's own marks, for the answers that count. Some stop within a character.
            touching = (
                (m, a) for m in marked for a in answers if m.start <= a.stop and a.start < m.stop
            )
            answers = [range(m.start, max(m.stop, a.stop)) for m, a in touching]
        marks = [False] * len(ids)
        for answer in answers:
            stop = self._turn_end(ids, answer)
            marks[answer.start : stop] = [True] * (stop - answer.start)
        return ids, marks

    def _as_the_template_takes(self, chat: Chat) -> Chat:
        """Some templates read a content as a list of parts, and pass over a plain string."""

        def shown(content: object) -> int:
            try:
                text = self._rendered(chat, [one | {"content": content} for one in chat.messages])
            except FsdError:
                return 0
            return int(text.count(_STAND_IN))

        if (count := shown(_STAND_IN)) >= len(chat.messages) or count >= shown(_parts(_STAND_IN)):
            return chat
        return chat._replace(
            messages=[m | {"content": _parts(m["content"])} for m in chat.messages]
        )

    def _rendered(self, chat: Chat, messages: list[dict[str, Any]], **options: bool) -> Any:
        try:
            options = {"tokenize": False} | options
            return self.tokenizer.apply_chat_template(messages, tools=chat.tools, **options)
        except (TemplateError, LookupError, TypeError, ValueError) as error:
            raise FsdError(
                f"does not suit the model's chat template: {str(error).rstrip('.')}. Give it the "
                "turns that the template takes, such as a system prompt in the user's turn."
            ) from error

    def _span(self, chat: Chat, turn: int, text: str) -> tuple[int, int] | None:
        """Where an answer is in the text: the part that changes if the answer does.

        Rendering the conversation up to each turn would not do, since templates treat a last turn
        specially.
        """
        messages = list(chat.messages)
        has_parts = isinstance(messages[turn].get("content"), list)
        content = _parts(_STAND_IN) if has_parts else _STAND_IN
        messages[turn] = {"role": "assistant", "content": content}
        if (other := self._rendered(chat, messages)) == text:
            return None  # The template leaves it out.
        start = len(commonprefix([text, other]))  # noqa: RUF071
        return start, len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071

    def _marked(self, chat: Chat, ids: list[int]) -> list[range]:
        template = self.tokenizer.get_chat_template(tools=chat.tools)
        if "endgeneration" not in template or not self.tokenizer.is_fast:
            return []
        asked = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        found = self._rendered(chat, chat.messages, **asked)
        marks = [0, *found["assistant_masks"], 0]
        edges = [n for n in range(len(marks) - 1) if marks[n] != marks[n + 1]]
        return list(map(range, edges[::2], edges[1::2])) if found["input_ids"] == ids else []

    def _located(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[range]]:
        """The text's ids, and for each span of its characters the tokens that touch it."""
        if not self.tokenizer.is_fast:  # It gives no offsets.
            ids = self._ids(text)

            def before(place: int) -> tuple[int, bool]:
                shared = len(commonprefix([head := self._ids(text[:place]), ids]))  # noqa: RUF071
                return shared, shared < len(head)

            return ids, [range(before(start)[0], sum(before(stop))) for start, stop in spans]
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = ([pair[n] for pair in found["offset_mapping"]] for n in (0, 1))
        ranges = [range(bisect_right(ends, a), bisect_left(starts, b)) for a, b in spans]
        return found["input_ids"], ranges

    def _turn_end(self, ids: list[int], answer: range) -> int:
        """Where an answer stops: past the special token that follows it, or else past one token."""
        last = (p for p in reversed(answer) if not self._is_space(ids[p]))
        if (place := next(last, None)) is not None and self._ends_turns(ids[place]):
            return answer.stop
        later = (p for p in range(answer.stop, len(ids)) if not self._is_space(ids[p]))
        place = next(later, None)
        is_special = place is not None and ids[place] in self._added
        return place + 1 if place is not None and is_special else min(answer.stop + 1, len(ids))

    def _pieces(self, ids: list[int], marks: list[bool]) -> Iterator[Example]:
        """One example if the model takes it whole, since an answer depends on all before it."""
        length = self.max_length or self.limit
        # A piece begins with the last token of the one before, which predicts its first label.
        overlap = 1 if self.kind == "causal" else 0
        for first in range(0, max(1, len(ids) - overlap), length - overlap):
            part, counted = ids[first : first + length], marks[first : first + length]
            if self.kind != "causal":
                yield {"input_ids": part}
            elif any(counted[1:]):
                yield {"input_ids": part} | _labelled(part, counted)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _is_space(self, token: int) -> bool:
        return token not in self._added and not self.tokenizer.decode([token]).strip()

    def _ends_turns(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    @cached_property
    def _added(self) -> dict[int, Any]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {number: token for number, token in added if token.content.strip()}

    @cached_property
    def _specials(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and after it."""
        bare, whole = self._ids("a"), self.tokenizer("a")["input_ids"]
        places = range(len(whole) + 1)
        start = next(place for place in places if whole[place : place + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _labelled(ids: Sequence[int], marks: Sequence[object]) -> Example:
    """`shift_labels` stand at the places that predict them, whatever the model's loss expects."""
    labels = [token if is_marked else IGNORED for token, is_marked in zip(ids, marks, strict=True)]
    return {"labels": labels, "shift_labels": [*labels[1:], IGNORED]}
