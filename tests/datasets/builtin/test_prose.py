"""The texts for a language model."""

import pytest

from fsdbench.datasets import load_dataset
from fsdbench.estimators import FsdError


class Letters:
    """A tokenizer that needs no download."""

    def __call__(self, text, verbose):
        return {"input_ids": list(text.encode())}

    def __len__(self):
        return 256


def test_the_third_text_is_the_sentences_without_their_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda _: Letters())
    (folder := tmp_path / "text").mkdir()
    for name in ("wikitext-2-test.txt", "tiny-shakespeare.txt"):
        (folder / name).write_text("xyz" * 8000)
    assert load_dataset("gpt2-text", tmp_path).tasks == 2
    with pytest.raises(FsdError, match=r"needs .*sst2-train\.tsv"):
        load_dataset("gpt2-three-texts", tmp_path)
    (folder / "sst2-train.tsv").write_text("a bc\t1\ncb a\t0\n" * 2400)
    data = load_dataset("gpt2-three-texts", tmp_path)
    assert data.name.startswith("gpt2-three-texts-unofficial-")
    assert data.examples(3, "test").inputs.shape == (128, 32)
    assert bytes(data.examples(3, "train").inputs.unique().tolist()) == b"\n abc"
