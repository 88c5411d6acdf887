"""`fsdbench measure` and `fsdbench run` on tiny saved models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from problems import moved
from transformers_zoo import bert, gpt2, kl_per_token, padded, save_tokenizer, sentences

from fsdbench.datasets import Examples
from fsdbench.estimators import true_fsd
from fsdbench.harness.models.plain import Logits
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning.problem import load_problem
from fsdbench.harness.training import loop
from fsdbench.harness.training.truth import Truth

pytestmark = pytest.mark.usefixtures("here")


def write_lines(name, rows, labels=None):
    texts = [" ".join(f"w{token}" for token in row) for row in rows]
    if labels is None:
        Path(name).write_text("\n".join(texts))
    else:
        pd.DataFrame({"text": texts, "label": labels}).to_csv(name, index=False)


def saved(model, folder="old"):
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def measured(command, *words):
    done = command("measure", *words, "--json")
    assert done.status == 0, done.err
    return {(row["other"], row["label"]): row for row in json.loads(done.out)}


def test_measure_takes_a_folder_an_adapter_and_a_student(command):
    anchor, rows = saved(gpt2()), sentences(12)
    base = transformers.AutoModelForCausalLM.from_pretrained("old")
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    models = {
        "tuned": moved(anchor, 0.1),
        "adapter": get_peft_model(base, config).eval(),
        "student": gpt2(n_embd=4),
        "half": moved(anchor, 0.1).bfloat16(),
    }
    for name, model in models.items():
        model.save_pretrained(name)
    write_lines("a.txt", rows)
    flags = ["--anchor", "old", "--data", "a.txt", "--estimators", "exact,weights"]
    found = measured(command, *flags, "--other", *models)
    for name, model in models.items():
        row, expected = found[name, "exact"], kl_per_token(anchor, model.float(), rows).item()
        assert (row["distance"], row["per"]) == ("kl", "position")
        assert [row["true_fsd"], row["estimate"]] == pytest.approx([expected] * 2, rel=1e-4)
    statuses = [found[name, "weights"]["status"] for name in models]
    assert statuses == ["done", "done", "skipped", "done"]


def test_measure_prepares_images_as_the_models_processor_does(command):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, image_size=16, patch_size=8)
    model = moved(anchor := transformers.ViTForImageClassification(config).eval(), 0.1)
    scaling = {"image_mean": [0.1, 0.5, 0.7], "image_std": [0.2, 0.3, 0.4]}
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, **scaling)
    for part, folder in [(anchor, "old"), (processor, "old"), (model, "new")]:
        part.save_pretrained(folder)
    pixels = np.random.randint(256, size=(4, 16, 16, 3), dtype="u1")
    Path("images").mkdir()
    for number, one in enumerate(pixels):
        Image.fromarray(one).save(f"images/{number}.png")
    inputs = processor(list(pixels), return_tensors="pt")["pixel_values"]
    np.save("pixels.npy", pixels)
    np.save("prepared.npy", inputs)
    expected = (model(inputs).logits - anchor(inputs).logits).square().sum().item() / 8
    for data in ("images", "pixels.npy", "prepared.npy"):
        flags = ["--anchor", "old", "--other", "new", "--estimators", "coreset", "--data", data]
        (row,) = measured(command, *flags, "--distance", "euclidean").values()
        assert [row["true_fsd"], row["estimate"]] == pytest.approx([expected] * 2, rel=1e-4)


def test_run_compares_estimators_on_a_language_model(command):
    saved(gpt2())
    write_lines("a.txt", sentences(60))
    write_lines("b.txt", [[3, 4, 5, 6, 7]] * 60)
    flags = ["--model", "old", "--data", "a.txt", "--later", "b.txt", "--max-length", 8]
    experiments = ["fidelity", "minimization", "cost"]
    done = command("run", *experiments, *flags, "--estimators", "exact,coreset", "--jobs", 1)
    assert done.status == 0, done.err
    pairs = pd.read_csv("results/tables/fidelity.csv").query("label == 'exact'")
    assert (len(pairs), set(pairs["distance"])) == (6, {"kl"})
    assert pairs["estimate"].tolist() == pytest.approx(pairs["true_fsd"].tolist(), rel=1e-3)
    last = pd.read_csv("results/tables/minimization.csv").groupby("label")["true_fsd"].min()
    assert last["coreset"] < last["none"]
    assert (pd.read_csv("results/tables/cost.csv")["gradient_seconds"] > 0).all()


def test_a_language_models_task_is_its_text_in_windows():
    anchor = saved(gpt2())
    write_lines("a.txt", rows := sentences(40))
    problem = load_problem(ProblemOptions(model="old", data=Path("a.txt"), max_length=4), "")
    (inputs, labels), tokens = problem.data.examples(1, "train"), np.concatenate(rows).tolist()
    assert inputs.flatten().tolist() == tokens[: inputs.numel()]
    assert labels.flatten().tolist() == tokens[1 : inputs.numel() + 1]
    assert len(tokens) - inputs.numel() <= 4
    network = problem.architecture.new(problem.data, 0)
    torch.testing.assert_close(network(inputs), anchor(inputs).logits)
    moved(anchor, 0.1).save_pretrained("elsewhere/old")
    save_tokenizer("elsewhere/old")
    other = load_problem(
        ProblemOptions(model="elsewhere/old", data=Path("a.txt"), max_length=4), ""
    )
    assert other.data.name != problem.data.name


def test_a_classifiers_padding_is_masked_and_its_names_keep_their_numbers(command):
    anchor = saved(bert(id2label={0: "Pos", 1: "Neg"}, pad_token_id=1))
    write_lines("a.csv", rows := sentences(30), ["neg", "pos"] * 15)
    choice = ProblemOptions(model="old", data=Path("a.csv"), target="label")
    problem = load_problem(choice, "")
    inputs, labels = problem.data.examples(1, "train")
    assert labels.tolist() == [1, 0] * 15
    network = problem.architecture.new(problem.data, 0)
    torch.testing.assert_close(network(inputs), anchor(**padded(rows)).logits)
    assert (problem.data.examples(2, "train").inputs == -1).any()
    flags = ["--model", "old", "--data", "a.csv", "--target", "label", "--estimators", "coreset"]
    assert command("run", "fidelity", *flags, "--jobs", 1).status == 0


def test_run_takes_a_timm_folder_in_two_processes(command):
    anchor = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(anchor, "old", safe_serialization=True)
    np.savez(
        "a.npz", x=np.random.randint(256, size=(30, 32, 32, 3), dtype="u1"), y=np.arange(30) % 3
    )
    flags = ["--model", "old", "--data", "a.npz", "--estimators", "exact", "--jobs", 2]
    done = command("run", "fidelity", *flags)
    assert done.status == 0, done.err
    pairs = pd.read_csv("results/tables/fidelity.csv")
    assert pairs["estimate"].tolist() == pytest.approx(pairs["true_fsd"].tolist(), rel=1e-2)


@pytest.mark.parametrize("vocabulary", [31, 5000])
def test_the_truth_in_passes_is_the_truth_after_the_anchor_has_been_trained(
    monkeypatch, vocabulary
):
    monkeypatch.setattr(loop, "_HELD_OUTPUTS", 3 * 4 * vocabulary)
    anchor, ids = Logits(gpt2(vocab_size=vocabulary)), torch.randint(31, (10, 4))
    model = moved(anchor, 0.1)
    expected, truth = (
        true_fsd(anchor, model, ids, distance="kl"),
        Truth(anchor, Examples(ids, ids), "kl"),
    )
    anchor.load_state_dict(model.state_dict())
    assert truth(anchor) == pytest.approx(expected, rel=1e-5)
    best = model(ids).argmax(-1)
    best[0] += 1
    assert loop.accuracy(model, Examples(ids, best)) == 90


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (gpt2, ["--anchor", "a.pt"], "its own anchor"),
        (gpt2, ["--max-length", 99], "32 tokens at most"),
        (gpt2, ["--target", "label"], "its labels are its tokens"),
        (gpt2, ["--mean", 1], "--mean does not apply to text"),
        (bert, [], "--target"),
        (bert, ["--target", "label"], "class '7'"),
        (lambda: bert(transformers.BertForMaskedLM), [], "not a BertForMaskedLM"),
    ],
)
def test_run_names_what_it_cannot_do(command, model, flags, words):
    saved(model())
    write_lines("a.csv", sentences(30), [0, 7] * 15)
    done = command("run", "fidelity", "--model", "old", "--data", "a.csv", *flags)
    assert done.status == 2
    assert words in done.err
    assert not Path("results").exists()
