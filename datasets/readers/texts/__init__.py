"""Data for a language model: texts, conversations, pairs of texts, or token ids."""

from fsdbench.datasets.readers.texts.examples import TOKEN_COLUMNS, Chat, Pair, Texts
from fsdbench.datasets.readers.texts.sources import read_texts, texts_of

__all__ = ["TOKEN_COLUMNS", "Chat", "Pair", "Texts", "read_texts", "texts_of"]
