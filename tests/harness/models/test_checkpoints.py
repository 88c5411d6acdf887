"""Checkpoints as people save them load exactly, or are refused with the way out."""

import argparse
import io
import json
import os
import pathlib
import pickle
import sys
import zipfile
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.harness.models import checkpoint_files
from fsdbench.harness.models.checkpoints import load_checkpoint
from fsdbench.harness.models.factories import ModelFactory


def network(seed, width=4):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
        model(torch.randn(8, 3))
    return model


STATE, OTHER = network(1).state_dict(), network(2).state_dict()


def prefixed(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


def without(name):
    return {key: value for key, value in STATE.items() if key != name}


def saved(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def optimizer_state():
    model = network(1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def assert_holds(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


@pytest.fixture
def load(tmp_path):
    """Writes bytes as they are and anything else with torch. Gives the model and the notes."""

    def call(content, model=None, suffix="", **options):
        path = tmp_path / "weights.ckpt"
        path.write_bytes(content if isinstance(content, bytes) else saved(content))
        model = network(0) if model is None else model
        return model, " ".join(load_checkpoint(model, f"{path}{suffix}", **options))

    return call


SAVED = {
    "state dict": (STATE, ""),
    "before zip files": (saved(STATE, _use_new_zipfile_serialization=False), ""),
    "safetensors": (safetensors.torch.save(dict(STATE), {"format": "pt"}), ""),
    "parameters": (network(1).state_dict(keep_vars=True), ""),
    "lightning": (
        {
            "epoch": 3,
            "pytorch-lightning_version": "2.4.0",
            "state_dict": prefixed("net."),
            "optimizer_states": [optimizer_state()],
            "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
            "hyper_parameters": {"lr": 0.1},
        },
        "under 'state_dict.net'",
    ),
    "training script": (
        {
            "model": STATE,
            "optimizer": optimizer_state(),
            "args": argparse.Namespace(lr=0.1),
            "accuracy": np.float64(0.9),
            "loss": torch.tensor(0.2),
            "random": (torch.get_rng_state(), np.random.RandomState(0).get_state()),
        },
        "under 'model'",
    ),
    "tuple": ((STATE, optimizer_state(), 7), "under '0'"),
    "epoch among the weights": ({**STATE, "epoch": 7}, ""),
    "DataParallel": (nn.DataParallel(network(1)).state_dict(), "under 'module'"),
    "torch.compile": (prefixed("_orig_mod."), "under '_orig_mod'"),
    "wrapper": (nn.ModuleDict({"backbone": network(1)}).state_dict(), "under 'backbone'"),
    "combined": ({"state_dict": prefixed("module._orig_mod.net.")}, "_orig_mod.net'"),
    "combined, safetensors": (safetensors.torch.save(prefixed("_orig_mod.module.")), "module'"),
    "compiled layer by layer": (
        {name.replace(".", "._orig_mod."): value for name, value in STATE.items()},
        "torch.compile",
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_they_were_saved_they_are_the_same_weights(load, way):
    content, note = SAVED[way]
    model, notes = load(content)
    assert_holds(model, STATE)
    assert note in notes if note else not notes


def test_a_model_that_is_itself_wrapped_takes_plain_names(load):
    model, _ = load(STATE, nn.DataParallel(network(0)))
    assert_holds(model.module.cpu(), STATE)


def test_a_layer_named_module_is_no_wrapper(load):
    def pair(*seeds):
        return nn.ModuleDict({"module": nn.ModuleList([network(seeds[0])]), "0": network(seeds[1])})

    assert_holds(load(pair(1, 2).state_dict(), pair(0, 0))[0], pair(1, 2).state_dict())


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ({"model": STATE, "ema": OTHER}, ("model", "ema")),
        ({"model": prefixed("module."), "ema": OTHER}, ("model.module", "ema")),
        (prefixed("student.") | prefixed("teacher.", OTHER), ("student", "teacher")),
        ({**STATE, "best": OTHER}, (".", "best")),
        ([STATE, OTHER], ("0", "1")),
    ],
)
def test_where_two_candidates_fit_the_key_is_asked_for(load, content, keys):
    with pytest.raises(FsdError, match=r"2 sets of weights.*--key") as refusal:
        load(content)
    for key, state in zip(keys, (STATE, OTHER), strict=True):
        assert repr(key) in str(refusal.value)
        assert_holds(load(content, key=key)[0], state)
        assert_holds(load(content, suffix=f":{key}", key="overruled")[0], state)


def test_weights_beside_the_models_need_the_key_too(load):
    content = prefixed("net.") | {"head.weight": torch.ones(2, 2)}
    with pytest.raises(FsdError, match=r"also 'head\.weight'.*--key net"):
        load(content)
    assert_holds(load(content, key="net")[0], STATE)


def test_averaged_weights_in_a_form_of_their_own_are_mentioned(load):
    model, notes = load({"model": STATE, "ema": {"shadow_params": list(OTHER.values())}})
    assert_holds(model, STATE)
    assert "Did not use the averaged weights under 'ema'" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (without("2.bias"), "lacks the parameter '2.bias'"),
        (without("1.running_var"), "lacks the buffer '1.running_var'"),
        (prefixed("module.", without("2.bias")), "it lacks the parameter '2.bias'"),
        (prefixed("net.", without("2.bias")) | {"2.bias": STATE["2.bias"]}, "does not fit"),
        ({**STATE, "3.weight": torch.ones(2)}, "has '3.weight', which the model lacks"),
        (network(1, 5).state_dict(), r"'0.weight' has shape \(5, 3\) in the file and \(4, 3\)"),
        ({"fc.weight": torch.ones(2)}, "lacks the parameter '0.weight'"),
        ({**STATE, "2.bias": torch.ones(2, dtype=torch.int8)}, "torch.int8 in the file"),
        ({**STATE, "2.bias": torch.ones(2).to(torch.float8_e5m2)}, "quantized"),
        ({**STATE, "2.bias": torch.ones(2, device="meta")}, "no values"),
        ({**STATE, "2.bias": [0.0, 0.0]}, "a list, not a tensor"),
        (list(STATE.values()), "no named tensors"),
        (pickle.dumps({"weight": [1.0]}), "written by pickle"),
        (b"", "empty"),
        (b"a,b\n1,2\n", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_named_and_nothing_is_loaded(load, content, message):
    model = network(0)
    with pytest.raises(FsdError, match=message) as refusal:
        load(content, model)
    assert "weights.ckpt" in str(refusal.value)
    assert_holds(model, network(0).state_dict())


def test_a_wrong_key_or_path_is_named(load, tmp_path):
    with pytest.raises(FsdError, match="Did you mean 'model'"):
        load({"model": STATE}, key="modle")
    with pytest.raises(FsdError, match="is a folder"):
        load_checkpoint(network(0), tmp_path)
    with pytest.raises(FsdError, match=r"no checkpoint .*absent\.pt"):
        load_checkpoint(network(0), tmp_path / "absent.pt")


def test_tied_weights_are_stored_once_or_alike(load, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(source := tied(), tmp_path / "tied")
    assert_holds(load((tmp_path / "tied").read_bytes(), tied())[0], source.state_dict())
    with pytest.raises(FsdError, match="differ, but the model ties them"):
        load({**source.state_dict(), "1.weight": torch.ones(2, 2)}, tied())


def test_a_change_of_precision_is_reported_and_can_be_avoided(load):
    half = network(1).half().state_dict()
    assert "Converted float16 weights to float32" in load(half)[1]
    double = network(1).double()
    double[0].weight.data += 1e-12
    assert "Rounded float64 weights to float32" in load(double.state_dict())[1]
    assert_holds(load(double.state_dict(), widen=True)[0], double.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("unpickle", [True, False])
def test_weights_saved_on_a_gpu_load_on_the_cpu(load, monkeypatch, zipped, unpickle):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        content = saved(STATE, _use_new_zipfile_serialization=zipped)
    assert b"cuda:7" in content
    assert_holds(load(content, unpickle=unpickle)[0], STATE)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_runs_only_when_asked(load, tmp_path, zipped):
    class Settings:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = saved({"model": STATE, "cfg": Settings()}, _use_new_zipfile_serialization=zipped)
    with pytest.raises(FsdError, match=r"weights\.ckpt holds more than tensors.*--unpickle"):
        load(content)
    assert not (tmp_path / "ran").exists()
    assert_holds(load(content, unpickle=True)[0], STATE)
    assert (tmp_path / "ran").exists()


def test_a_whole_model_from_a_training_script_needs_unpickling(load, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    factory = ModelFactory.parse(f"{tmp_path}/train.py:Net(3, 2)")
    source = factory.build()
    with monkeypatch.context() as patch:
        patch.setattr(type(source), "__module__", "__main__")
        patch.setattr(sys.modules["__main__"], "Net", type(source), raising=False)
        content = saved(source)
    with pytest.raises(FsdError, match=r"__main__\.Net.*state_dict.*--unpickle"):
        load(content, factory.build())
    assert_holds(load(content, factory.build(), unpickle=True)[0], source.state_dict())
    with pytest.raises(FsdError, match="needs code that is not here"):
        load(content, nn.Linear(3, 2), unpickle=True)


@pytest.mark.parametrize("kind", ["state dict", "before zip files", "safetensors"])
def test_a_truncated_file_is_called_that_and_never_sent_to_be_unpickled(load, kind):
    content, model = SAVED[kind][0], network(0)
    content = content if isinstance(content, bytes) else saved(content)
    for size in range(9, len(content), 23):
        with pytest.raises(FsdError, match=r"weights\.ckpt is truncated.*again"):
            load(content[:size], model)


def test_damage_within_the_weights_is_noticed(load):
    content = bytearray(saved(STATE))
    content[content.index(STATE["0.weight"].numpy().tobytes())] ^= 1
    with pytest.raises(FsdError, match="damaged"):
        load(bytes(content))


def test_arrays_are_not_taken_for_a_damaged_checkpoint(load):
    np.savez(file := io.BytesIO(), x=np.ones(3))
    with pytest.raises(FsdError, match=r"not a checkpoint.*state_dict"):
        load(file.getvalue())


@pytest.mark.parametrize("kind", ["plain", "safetensors", "deflated"])
def test_the_size_limit_acts_before_anything_is_read(load, monkeypatch, kind):
    state = {"weight": torch.zeros(100, 100)}
    content = safetensors.torch.save(state) if kind == "safetensors" else saved(state)
    if kind == "deflated":
        source = zipfile.ZipFile(io.BytesIO(content))
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
            for name in source.namelist():
                packed.writestr(name, source.read(name))
        content = file.getvalue()
        assert len(content) < 10_000
    monkeypatch.setattr(checkpoint_files, "MAX_BYTES", 10_000)
    for owner, reader in [(torch, "load"), (safetensors.torch, "load_file")]:
        monkeypatch.delattr(owner, reader)
    with pytest.raises(FsdError, match="the limit is 10,000"):
        load(content)


class Windows:
    def __reduce__(self):
        return pathlib.WindowsPath, ("C:/runs",)


@pytest.mark.parametrize("unpickle", [False, True])
@pytest.mark.parametrize(
    "extra",
    [torch.__version__, defaultdict(list, loss=[1.0]), defaultdict(float, a=1.0), Windows()],
    ids=lambda extra: type(extra).__name__,
)
def test_harmless_things_beside_the_weights(load, extra, unpickle):
    assert_holds(load({"model": STATE, "extra": extra}, unpickle=unpickle)[0], STATE)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_named(load, protocol, zipped):
    content = saved(STATE, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(FsdError, match=r"pickle_protocol.*--unpickle"):
        load(content)
    assert_holds(load(content, unpickle=True)[0], STATE)


@pytest.mark.parametrize(
    "given", ["model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_shards_are_joined_and_a_missing_one_is_named(tmp_path, given):
    places = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(STATE)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name in set(places.values()):
        part = {key: STATE[key] for key in STATE if places[key] == name}
        safetensors.torch.save_file(part, tmp_path / name)
    load_checkpoint(model := network(0), tmp_path / given)
    assert_holds(model, STATE)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(FsdError, match=r"no checkpoint .*00001-of"):
        load_checkpoint(model, tmp_path / given)
