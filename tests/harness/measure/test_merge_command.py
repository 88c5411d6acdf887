"""`fsdbench merge` on tiny saved models. What it writes is opened by the models' own libraries."""

import re
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import transformers as T
from digits import ROOT
from PIL import Image
from problems import moved
from transformers_zoo import TEMPLATE, bert, byte_tokenizer, gpt2, kl_per_token, save_tokenizer

from fsdbench.estimators import true_fsd
from fsdbench.harness.measure import merging

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore")]

QUICK = ["--out", "out", "--steps", 2, "--lr", 1e-3]
TEXTS = [f"w{3 + n} w{30 - n} w5" for n in range(20)]
FILES = ["--data", "a.txt"] * 2


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr("fsdbench.estimators.core.objective._JUDGING_DRAWS", 2)


@pytest.fixture(autouse=True)
def texts(here):
    Path("a.txt").write_text("\n".join(TEXTS))


def save(**models):
    for name, model in models.items():
        model.save_pretrained(name)
        save_tokenizer(name)
    return list(models.values())


def relatives(base):
    return save(a=moved(base, 0.1), b=moved(base, 0.1))


def adapter(name, base, kind=T.AutoModelForCausalLM, **settings):
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    peft.get_peft_model(kind.from_pretrained(base), config).save_pretrained(name)


def table(done):
    """Each parent's drift to the average and to the result."""
    assert done.status == 0, done.err
    rows = re.findall(r"^ *(\w+) +(\S+) ± \S+ +(\S+) ± ", done.out, re.M)
    return {name: (float(before), float(after)) for name, before, after in rows}


def test_language_models_need_no_data_and_the_chat_models_settings_are_kept(command):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = T.LlamaConfig(vocab_size=259, num_hidden_layers=1, initializer_range=0.3, **sizes)
    chat = moved(base := T.LlamaForCausalLM(config).bfloat16(), 0.2)
    chat.config.bos_token_id = chat.generation_config.eos_token_id = 7
    for name, model, template in (("a", base, None), ("b", chat, TEMPLATE)):
        model.save_pretrained(name)
        byte_tokenizer(template).save_pretrained(name)
    flags = ["--steps", 20, "--lr", 0.01, "--estimator", "self-sample[length=4,skip=0]"]
    done = command("merge", "a", "b", "--out", "new/out", *flags)
    before, after = map(sum, zip(*table(done).values(), strict=True))
    assert after < before
    assert "chat template and generation settings of b" in done.out
    assert "fresh samples" in done.out
    model = T.AutoModelForCausalLM.from_pretrained("new/out")
    assert (model.config.bos_token_id, model.generation_config.eos_token_id) == (7, 7)
    assert model.dtype == torch.float32
    assert T.AutoTokenizer.from_pretrained("new/out").chat_template == TEMPLATE
    assert {path.name for path in Path().iterdir()} == {"a", "b", "new", "a.txt"}


def test_the_figures_are_the_saved_models_on_rows_that_were_not_fitted(command, monkeypatch):
    names = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    first, second = relatives(bert(**names))
    first.config.id2label = {n: f"LABEL_{n}" for n in range(3)}
    save(a=first)
    fitted, fit = set(), merging.fit

    def noting(name, anchor, data, **keywords):
        fitted.update(tuple(one["input_ids"]) for one in data)
        return fit(name, anchor, data, **keywords)

    monkeypatch.setattr(merging, "fit", noting)
    flags = ["--out", "out", "--steps", 20, "--lr", 3e-3, "--dtype", "bfloat16"]
    found = table(command("merge", "a", "b", *FILES, *flags))
    rows = [row for n in range(20) if (row := (3 + n, 30 - n, 5)) not in fitted]
    assert len(rows) == 4
    result = T.AutoModelForSequenceClassification.from_pretrained("out")
    assert (result.dtype, result.config.id2label) == (torch.bfloat16, names["id2label"])
    mean, theirs = bert(**names), second.state_dict()
    mean.load_state_dict({key: (one + theirs[key]) / 2 for key, one in first.state_dict().items()})
    for name, parent in (("a", first), ("b", second)):
        expected = [kl_per_token(parent, one, rows).item() for one in (mean, result.float())]
        assert found[name] == pytest.approx(expected, rel=2e-3)


def test_adapters_become_a_whole_model_whose_other_weights_are_the_bases(command):
    (base,) = save(base=gpt2())
    adapter("a", "base")
    adapter("b", Path("base").resolve(), r=2)
    Path("out").mkdir()
    done = command("merge", "a", "b", *QUICK, "--estimator", "coreset[size=8]")
    assert list(table(done)) == ["a", "b"]
    found = T.GPT2LMHeadModel.from_pretrained("out").state_dict()
    changed = [key for key, one in base.state_dict().items() if not one.equal(found[key])]
    assert changed == ["transformer.h.0.attn.c_attn.weight"]
    assert not Path("out/adapter_config.json").exists()
    assert T.AutoTokenizer.from_pretrained("out")("w3")["input_ids"] == [3]


def test_a_sentence_encoder_keeps_its_pooling_prompt_and_length(command):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    for part in (bert(T.BertModel, vocab_size=259), byte_tokenizer()):
        part.save_pretrained("bert")
    modules = [Transformer("bert"), Pooling(8, "max"), Dense(8, 5)]
    base = SentenceTransformer(modules=modules, prompts={"query": "Q: "}, device="cpu")
    moved(base, 0.1).save("a", create_model_card=False)
    base.add_adapter(peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    base.save("b", create_model_card=False)
    done = command("merge", "b", "a", *FILES, *QUICK, "--max-length", 8)
    assert "cosine" in done.out, done.err
    result = SentenceTransformer("out", device="cpu")
    assert (result.max_seq_length, result.prompts["query"]) == (32, "Q: ")
    assert result[1].get_config_dict() == base[1].get_config_dict()
    assert result.encode(TEXTS).shape == (20, 5)
    assert not Path("out/adapter_config.json").exists()


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_image_models_keep_their_preparation_and_labels(library, command):
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.randint(256, size=(10, 20, 20, 3), dtype="u1")):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    if library == "timm":
        settings = {"input_size": (3, 32, 32), "mean": (0.25,) * 3}
        base = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=settings)
    else:
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
        base = T.ResNetForImageClassification(T.ResNetConfig(id2label={0: "x", 1: "y"}, **sizes))
    for name in "ab":
        if library == "timm":
            labels = {"label_names": ["x", "y"]}
            timm.models.save_for_hf(moved(base, 0.02), name, labels, safe_serialization=True)
        else:
            moved(base, 0.02).save_pretrained(name)
            T.ViTImageProcessor(size=16, image_mean=[0.25] * 3).save_pretrained(name)
    assert list(table(command("merge", "a", "b", *["--data", "photos"] * 2, *QUICK))) == ["a", "b"]
    if library == "timm":
        settings = timm.create_model("local-dir:out", pretrained=True).pretrained_cfg
        mean, labels = settings["mean"], settings["label_names"]
    else:
        mean = T.AutoImageProcessor.from_pretrained("out").image_mean
        labels = T.AutoModelForImageClassification.from_pretrained("out").config.id2label.values()
    assert (list(mean), list(labels)) == ([0.25] * 3, ["x", "y"])


def with_setting(**changes):
    (model := gpt2(**changes)).load_state_dict(T.GPT2LMHeadModel.from_pretrained("b").state_dict())
    save(b=model)


def other_labels():
    second = relatives(bert(id2label={0: "no", 1: "yes"}))[1]
    second.config.id2label = {0: "yes", 1: "no"}
    save(b=second)
    return FILES


def other_bases():
    for name in "ab":
        Path(name).rename(f"base-{name}")
        adapter(name, f"base-{name}")


def soft_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    Path("b").rename("base")
    peft.get_peft_model(T.AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("b")


def only(*_):
    """For a fault that needs no flags."""


FAULTS = {
    "(31, 8) in the first and (40, 8)": lambda: only(save(b=gpt2(vocab_size=40))),
    "token 30 is 'w30' in the first and 'w99'": lambda: save_tokenizer("b", [*range(30), 99]),
    "class 0 is 'no' in the first and 'yes'": other_labels,
    "activation_function is 'gelu_new' and 'relu'": lambda: with_setting(
        activation_function="relu"
    ),
    "not fine-tuned from one base": lambda: only(save(a=gpt2(n_embd=32), b=gpt2(n_embd=32))),
    "different bases, base-a and base-b": other_bases,
    "cannot add the adapter b": soft_prompt,
    "b is no causal language model": lambda: only(save(b=bert())),
    "once for each of the 2 models": lambda: FILES[:2],
    "just one example": lambda: Path("a.txt").write_text("w3 w4") and FILES,
    "Unknown estimator": lambda: ["--estimator", "nothing"],
    "out exists already": lambda: Path("out/mine").mkdir(parents=True),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_before_the_work(words, command, monkeypatch):
    relatives(gpt2())
    flags, before = FAULTS[words]() or [], set(Path().rglob("*"))
    monkeypatch.setattr(merging, "fit", None)
    done = command("merge", "a", "b", *QUICK, *flags)
    assert (done.status, done.out) == (2, "")
    assert words in done.err
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (OSError, 2)])
def test_a_failure_while_saving_leaves_nothing(fault, status, command, monkeypatch):
    relatives(bert())
    before, minimize = set(Path().rglob("*")), merging.minimize

    def fail(*_, **__):
        raise fault

    def then_fail(*arguments, **keywords):
        monkeypatch.setattr(T.PreTrainedTokenizerBase, "save_pretrained", fail)
        return minimize(*arguments, **keywords)

    monkeypatch.setattr(merging, "minimize", then_fail)
    assert command("merge", "a", "b", *FILES, *QUICK, "--out", "deep/out").status == status
    monkeypatch.setattr(merging, "fit", None)  # It now fails from the start, which shows at once.
    done = command("merge", "a", "b", *FILES, *QUICK)
    assert done.status == status
    assert ("Cannot save a model like a" in done.err) == (fault is OSError)
    assert set(Path().rglob("*")) == before


def test_a_folder_that_appears_meanwhile_stays_and_so_does_the_merge(command, monkeypatch):
    relatives(bert())
    minimize = merging.minimize

    def intruding(*arguments, **keywords):
        Path("out").mkdir()
        Path("out/config.json").write_text("mine")
        return minimize(*arguments, **keywords)

    monkeypatch.setattr(merging, "minimize", intruding)
    done = command("merge", "a", "b", *FILES, *QUICK)
    assert done.status == 2
    assert "out-2" in done.err.splitlines()[-1]
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
    assert T.AutoModelForSequenceClassification.from_pretrained("out-2").num_labels == 2


def test_the_manuals_example_beats_the_average():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/merging.md").read_text("utf-8"), re.S
    )
    exec(code, names := {})
    first, second = (expert.state_dict() for expert in names["experts"])
    names["base"].load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    for expert, x in zip(names["experts"], names["inputs"], strict=True):
        assert true_fsd(expert, names["model"], x) < true_fsd(expert, names["base"], x) / 2


def test_the_average_is_saved_if_training_ends_further_off(command, monkeypatch):
    parents, trained = relatives(gpt2()), merging.minimize

    def misled(model, *summaries, **settings):
        found = trained(model, *summaries, **settings)
        model.load_state_dict(moved(model, 1).state_dict())
        return found

    monkeypatch.setattr(merging, "minimize", misled)
    done = command("merge", "a", "b", *QUICK, *FILES)
    assert all(before < after for before, after in table(done).values())
    assert "the plain average was saved" in done.out
    saved = T.AutoModelForCausalLM.from_pretrained("out")
    for found, *each in zip(saved.parameters(), *(p.parameters() for p in parents), strict=True):
        torch.testing.assert_close(found, sum(each) / 2)


def test_a_mistyped_folder(command):
    relatives(gpt2())
    assert "There is no folder ./c" in command("merge", "a", "./c", *QUICK).err
