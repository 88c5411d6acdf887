"""Texts in turn, for a model that predicts the next token."""

import argparse
import inspect
import re
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from fsdbench.datasets.given import Task, given_tasks, next_token_task
from fsdbench.datasets.readers.interface import Array
from fsdbench.datasets.readers.opening import read_text
from fsdbench.datasets.tasks import TaskSequence, fingerprint
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.extras import library

LENGTH = 32
GPT2 = "distilbert/distilgpt2"
_FILES = {
    "wikitext-2-test.txt": "the test split of wikitext-2-raw-v1 without its blank lines, from "
    "https://huggingface.co/datasets/Salesforce/wikitext",
    "tiny-shakespeare.txt": "data/tinyshakespeare/input.txt of https://github.com/karpathy/char-rnn",
    "sst2-train.tsv": "the training sentences of SST-2, lower-cased, each on a line with a "
    "tab and its label, from the Stanford Sentiment Treebank",
}
_USUAL = {2: "1d929aaf", 3: "9bdabf37"}
"""The start of the fingerprint of so many of them."""


def text_tiny(name: str, network: str, data_dir: Path) -> TaskSequence:
    """Python's reference manual, then the code of `argparse`. Both vary with Python's version."""
    prose = "".join(topics[key] for key in sorted(topics))
    texts = (" ".join(text.split()) for text in (prose, inspect.getsource(argparse)))
    return _tasks(name, network, [_bytes(text) % 128 for text in texts], 128, 1024, 256)


def text_small(name: str, network: str, data_dir: Path) -> TaskSequence:
    name, texts = _read(name, data_dir)
    return _tasks(name, network, list(map(_bytes, texts)), 256, 8192, 1024)


def gpt2_text(name: str, network: str, data_dir: Path) -> TaskSequence:
    data = _for_gpt2(*_read(name, data_dir), network, 512, 64)
    return replace(data, notes=("distilgpt2 was trained on neither of these texts.",))


def gpt2_three_texts(name: str, network: str, data_dir: Path) -> TaskSequence:
    return _for_gpt2(*_read(name, data_dir, 3), network, 560, 128)


def _for_gpt2(name: str, texts: list[str], network: str, train: int, test: int) -> TaskSequence:
    try:
        tokenizer = library("transformers").AutoTokenizer.from_pretrained(GPT2)
    except OSError as error:
        raise FsdError(f"Cannot get the tokenizer of {GPT2}: {error}") from error
    tokens = [np.array(tokenizer(text, verbose=False)["input_ids"]) for text in texts]
    return _tasks(name, network, tokens, len(tokenizer), train, test)


def _bytes(text: str) -> Array:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int64)


def _read(name: str, data_dir: Path, count: int = 2) -> tuple[str, list[str]]:
    """Results on other texts than the usual ones get another name."""
    texts = []
    for file, source in list(_FILES.items())[:count]:
        if not (path := data_dir / "text" / file).is_file():
            raise FsdError(
                f"{name} needs {path}: {source}. Or name another folder with --data-dir."
            )
        text = read_text(path, "utf-8-sig")[0].replace("\r\n", "\n")
        texts.append(re.sub(r"\t.*", "", text) if path.suffix == ".tsv" else text)
    content = fingerprint(*map(_bytes, texts))[:8]
    return name if content == _USUAL[count] else f"{name}-unofficial-{content}", texts


def _tasks(
    name: str, network: str, texts: list[Array], vocabulary: int, train: int, test: int
) -> TaskSequence:
    """Each text gives that many windows, from all over it."""
    tasks = []
    for tokens in texts:
        inputs, labels, *_ = next_token_task(tokens, LENGTH)
        if len(inputs) < train + test:
            raise FsdError(f"{name} needs texts of {(train + test) * LENGTH + 1:,} tokens or more.")
        # RandomState's stream is frozen, so the windows are the same with every NumPy.
        order = np.random.RandomState(0).permutation(len(inputs))
        first, second = order[:train], order[train : train + test]
        tasks.append(Task(inputs[first], labels[first], inputs[second], labels[second]))
    data = given_tasks(name, network, tasks)
    return replace(data, classes=vocabulary, distance="kl", score="likelihood")
