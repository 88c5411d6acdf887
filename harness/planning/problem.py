"""The problem of a run: its data, its network, any given anchor, and their joint name.

A problem that is not built in gets a few passes before any job starts, which show whether its
parts fit.
"""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from fsdbench.datasets import DATASETS, Examples, Task, TaskSequence, load_dataset
from fsdbench.datasets.builtin.downloads import NotDownloaded
from fsdbench.datasets.given import GivenTasks, given_tasks
from fsdbench.datasets.readers.user_data import UserData
from fsdbench.datasets.tasks import Loss
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.basics.registry import is_built_in, module_of
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.inspection import InputOptions, inspect
from fsdbench.estimators.inputs.model_info import config_of
from fsdbench.estimators.networks.checks import require_deterministic
from fsdbench.estimators.networks.copies import freeze, frozen_copy
from fsdbench.estimators.networks.running import Head, evaluating, placement
from fsdbench.harness.architectures import NETWORKS, Architecture, task_view
from fsdbench.harness.engine.jobs import Result, digest
from fsdbench.harness.identity.builds import Contents, lasting_identity
from fsdbench.harness.identity.code import Code
from fsdbench.harness.models.data_files import DataFile, takes_text, try_on
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.images import image_preparation
from fsdbench.harness.models.loading import load_weights, precision_for
from fsdbench.harness.models.plain import PretrainedFactory
from fsdbench.harness.models.pretrained import load_tokenizers
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning.text_tasks import text_tasks
from fsdbench.harness.training.anchors import Anchor, Weights
from fsdbench.harness.training.loop import train

USERS_DATA = "own"
"""Stands for all data from files and plugins, in a profile's overrides."""

PRETRAINED = "pretrained"
"""Stands there for the user's pretrained model, on any data."""

_MAX_NAME_CHARACTERS = 32
_TRIAL_ROWS = 8
_DISTANCES = {"cross-entropy": "kl", "binary": "bernoulli-kl", "squared": "euclidean"}
"""The distance that takes the outputs for what each loss takes them."""


@dataclass(frozen=True)
class Problem:
    data: TaskSequence
    architecture: Architecture
    weights: Weights | None
    kind: str
    """Which of a profile's overrides apply."""
    is_built_in: bool
    """Whether it is a built-in data set with its usual network, which are known to fit."""
    former_names: Sequence[str] = ()
    """What earlier releases would have called it, the latest first."""


@dataclass(frozen=True)
class _FromFactory:
    factory: ModelFactory
    contents: Contents
    dtype: torch.dtype | None = None
    process: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self, data: TaskSequence | None = None) -> nn.Module:
        if os.getpid() != self.process:
            _require_unedited(self.factory, self.contents)
        network = self.factory.build()
        self.contents.require_same(network, self.factory.name)
        return network if self.dtype is None else network.to(self.dtype)


@cache
def _require_unedited(factory: ModelFactory, contents: Contents) -> None:
    """A worker imports the file for itself, and must find what the job keys stand for."""
    if ModelFactory.parse(f"{factory.path}:{factory.call}") != factory:
        raise FsdError(f"The code of {factory.name} was edited during the run. Run it again.")
    with private_randomness(0):
        contents.require_same(factory.build(), factory.name, just_imported=True)


def load_problem(choice: ProblemOptions, dataset: str) -> Problem:
    """`dataset` is used unless the choice has files.

    Whatever is not built in is named after its parts and a hash of their content. So results for
    other data, another model or another anchor never join or replace its results.
    """
    notes: list[str] = []
    architecture, data_code = _architecture(choice, notes), Code()
    build = None if architecture is None else architecture.build
    pretrained = build if isinstance(build, PretrainedFactory) else None
    if pretrained is not None and takes_text(pretrained.original):
        data, kind = _from_texts(choice, pretrained), USERS_DATA
    elif choice.max_length is not None or choice.mask_key is not None:
        flag = "--mask-key" if choice.max_length is None else "--max-length"
        raise FsdError(f"{flag} applies only to a pretrained model that takes text.")
    elif choice.data is not None:
        assert architecture is not None
        data, kind = _from_files(choice, architecture, notes), USERS_DATA
    else:
        data, kind = _from_catalog(dataset, choice.data_dir, notes), dataset
        if not is_built_in(DATASETS[dataset]):
            data_code, kind = Code.of_modules(module_of(DATASETS[dataset])), USERS_DATA
            data = dataclasses.replace(data, source=data_code.key)
    architecture, weights = architecture or Architecture.named(data.network), None
    if choice.anchor is not None:
        network = architecture.new(data, 0)
        remarks = load_weights(network, choice.anchor, choice)
        said = f"The anchor is {Path(choice.anchor).name}, for every seed."
        notes.append(" ".join([said, *remarks]))
        weights = Weights(checksum(network.state_dict()), dict(network.state_dict()))
    if pretrained is not None:
        weights, kind = Weights(pretrained.code.key, {}), PRETRAINED
        pretrained.require_merged_alike(data.examples(1, "train").inputs[:2])
        if config_of(pretrained.original) is not None:
            data = dataclasses.replace(data, distance=_DISTANCES[data.loss])
    built_in = kind != USERS_DATA and architecture.name == data.network and weights is None
    name, *former = [data.name] if built_in else _names(data, data_code, architecture, weights)
    notes = [*data.notes, *notes] if choice.data is None else [*notes, *data.notes]
    data = dataclasses.replace(data, name=name, network=architecture.name, notes=tuple(notes))
    return Problem(data, architecture, weights, kind, built_in, former)


def _architecture(choice: ProblemOptions, notes: list[str]) -> Architecture | None:
    """None: the data set's own."""
    if choice.model is None:
        return None if choice.network is None else Architecture.named(choice.network)
    if choice.is_pretrained:
        precision = torch.float64 if choice.float64 else torch.float32
        pretrained = PretrainedFactory.of(choice.model, choice.trust_remote_code, precision)
        notes.append(f"The anchor is {choice.model}, in {precision}, for every seed.")
        return Architecture(pretrained.name, pretrained.code, pretrained)
    factory = ModelFactory.parse(choice.model)
    with private_randomness(0):
        sample = factory.build()
    dtype = precision_for(sample, "float64" if choice.float64 else None)
    if dtype is torch.float32:
        narrow = placement(sample)[0]
        notes.append(f"The model runs in float32, as {narrow} would round small steps away.")
    build = _FromFactory(factory, Contents.of(factory.build), dtype)
    key, *lasting = (digest([part, str(dtype)]) for part in dataclasses.astuple(factory.code))
    return Architecture(factory.name, Code(digest([key, build.contents.key]), *lasting), build)


def _files(choice: ProblemOptions) -> list[DataFile]:
    """One for each task."""
    return [DataFile.of(path, choice) for path in (choice.data, *choice.later) if path]


def _from_catalog(name: str, data_dir: Path | None, notes: list[str]) -> TaskSequence:
    entry = DATASETS.find(name)
    try:
        data = load_dataset(name, data_dir)
    except NotDownloaded as missing:  # In a dry run only.
        notes.append(f"{missing} A run would download it, so {name} has its official size here.")
        assert entry.placeholder is not None
        return entry.placeholder(name, entry.network)
    if data.name != name:
        notes.append(f"The files are not the official ones, so the data is named {data.name}.")
    return data


def _from_texts(choice: ProblemOptions, model: PretrainedFactory) -> TaskSequence:
    if choice.data is None:
        raise FsdError(f"{model.name} takes text. Name a file of it with --data.")
    if choice.loss not in (None, "cross-entropy"):
        raise FsdError("A model of text is trained with cross-entropy. Leave out --loss.")
    tokenizers = load_tokenizers([model.source], model.trust_remote_code)
    return text_tasks(_files(choice), model.name, model.original, tokenizers)


def _from_files(
    choice: ProblemOptions, architecture: Architecture, notes: list[str]
) -> TaskSequence:
    """The user's model settles their shape. A registered network is made to fit them instead."""
    build, network, sample, images = architecture.build, architecture.name, None, None
    if isinstance(build, _FromFactory | PretrainedFactory):
        with private_randomness(0):
            sample = build()
    if isinstance(build, PretrainedFactory):
        images = image_preparation(build.source, build.original)
    files, like, tasks = _files(choice), None, []
    for file in files:
        read = file.arrays(sample, images, like)
        like = like or read
        tasks.append(_task(file.path, read, notes))
    inputs, labels = cast(tuple[Tensor, Tensor], tasks[0][:2])
    loss = cast(Loss | None, choice.loss)
    if loss is None and sample is not None:
        loss = _implied_loss(_outputs(sample, inputs[:3]), labels)
    first, titles = files[0].path, [str(file.path) for file in files]
    data = given_tasks(first.absolute().stem, network, tasks, loss=loss, titles=titles)
    if sample is None and loss is None and data.classes > len(inputs) // 2 > 1:
        raise FsdError(
            f"The labels of {first} would make {data.classes:,} classes for {len(inputs):,} "
            "examples. Say what they are: --loss squared, or --loss cross-entropy."
        )
    notes.append(f"{network} is trained with the {data.loss} loss.")
    return data


def _task(path: Path, read: UserData, notes: list[str]) -> Task:
    if read.labels is None:
        raise FsdError(
            f"The experiments train the network, but {path} was read without labels. "
            "Name them with --target, or their file with --labels."
        )
    inputs, remarks = read.inputs, []
    task = Task(inputs, read.labels)
    if read.test_inputs is not None and read.test_labels is not None:
        task = Task(*task[:2], read.test_inputs, read.test_labels)
    elif read.test_inputs is not None:
        remarks.append("Its test split has no labels, and is not used.")
    found = f"{len(inputs):,} training examples of shape {tuple(inputs.shape[1:])}."
    notes.append(f"{path.absolute().name}: {' '.join([found, *read.notes, *remarks])}")
    return task


def _implied_loss(outputs: Tensor, labels: Tensor) -> Loss:
    """An output for each label is regression. Shapes that fit neither way are refused later."""
    if outputs[0].numel() != labels[0].numel() and not labels.is_floating_point():
        return "cross-entropy"
    if ((labels == 0) | (labels == 1)).all():
        raise FsdError(
            "The labels are 0 and 1, and the model has one output for each. Say what it gives: "
            "--loss binary for a logit, or --loss squared for a probability or any other number."
        )
    return "squared"


def _names(
    data: TaskSequence, data_code: Code, architecture: Architecture, weights: Weights | None
) -> list[str]:
    """Today's name, and then the former ones.

    Each is like `model-net-on-wine-1a2b3c4d`: plain enough for a file name and a spreadsheet.
    """
    entry = NETWORKS.get(architecture.name)
    network_code = Code() if entry and is_built_in(entry) else architecture.code
    if isinstance(data, GivenTasks):  # A plugin's class may give any fingerprint, but not this one.
        data_code = Code()
    network, dataset = (
        "-".join(re.findall(r"[^\W_]+", text.lower()))[:_MAX_NAME_CHARACTERS].strip("-") or "x"
        for text in (architecture.name.replace(".py:", ":"), data.name)
    )

    def name(data_hash: str, *network_hashes: str) -> str:
        tasks = [data.fingerprint, data.loss, data.multi_head]
        content = [tasks, data_hash, [architecture.name, *network_hashes], weights]
        return f"{network}-on-{dataset}-{digest(content)[:8]}"

    by_code = name(data_code.identity, network_code.identity)
    former = name(data_code.former, network_code.former)
    if network_code == Code() or isinstance(architecture.build, PretrainedFactory):
        return [by_code, former]
    inputs = data.examples(1, "train").inputs
    built = lasting_identity(lambda seed: architecture.new(data, seed), inputs)
    return [name(data_code.identity, network_code.identity, built), by_code, former]


def preflight(anchor: Anchor, distance: str) -> None:
    """Raises `FsdError` for what would fail every job, or give wrong numbers."""
    if not torch.cuda.is_available():  # A cluster's login node has no GPU.
        anchor = dataclasses.replace(anchor, device="cpu")
    try:
        with private_randomness(0, torch.device(anchor.device)):
            _preflight(anchor, distance)
    except FsdError:
        raise
    except Exception as error:
        raise FsdError(
            f"{anchor.data.network} fails on examples of shape {anchor.data.input_shape}: "
            f"{describe(error)}"
        ) from error


def _preflight(anchor: Anchor, distance: str) -> None:
    data, model = anchor.data, anchor.initial_network()
    whole, first = model.network if isinstance(model, Head) else model, anchor.examples(1)
    few = first.select(torch.arange(min(_TRIAL_ROWS, len(first.inputs))))
    outputs = _outputs(whole, few.inputs)
    _require_shape(data, outputs, few.labels)
    outputs = _outputs(model, few.inputs)
    # A given anchor must be the same function for every seed.
    again = anchor if anchor.weights is None else dataclasses.replace(anchor, seed=anchor.seed + 1)
    rebuilt = freeze(again.network(Result(tensors=model.state_dict())))
    with evaluating(model, few.inputs.device):
        require_deterministic(model, few.inputs, "network", rebuilt)
    for task in range(1, data.tasks + 1):
        _outputs(task_view(model, data, task), _extremes(anchor.examples(task)))
    _require_distance(anchor, model, few, distance)
    frozen_copy(model)
    _require_training(data, model, few)


def _outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    found: object = try_on(model, inputs)
    if not isinstance(found, Tensor) or not found.is_floating_point():
        kind = getattr(found, "dtype", type(found).__name__)
        raise FsdError(f"The network returns {kind}. Have it return one tensor of raw outputs.")
    if not found.isfinite().all():
        raise FsdError("The network's outputs on the data hold NaN or infinity.")
    return found


def _extremes(examples: Examples) -> Tensor:
    """The rows with the least and the greatest value, which an embedding table may lack."""
    rows = examples.inputs.reshape(len(examples.inputs), -1)
    return examples.inputs[torch.stack([rows.amin(1).argmin(), rows.amax(1).argmax()])]


def _require_shape(data: TaskSequence, outputs: Tensor, labels: Tensor) -> None:
    shape, wanted = tuple(outputs.shape), tuple(labels.shape)
    found = f"{data.network} gives outputs of shape {shape} for labels of shape {wanted}"
    if data.multi_head:
        if shape != (len(labels), data.outputs):
            raise FsdError(
                f"{found}, but {data.tasks} heads of {data.classes} need {data.outputs} outputs."
            )
    elif data.loss != "cross-entropy":
        if shape not in (wanted, (*wanted, 1)):
            raise FsdError(f"{found}. The {data.loss} loss needs one output for each label.")
    elif shape[:-1] != wanted or shape[-1] < 2:
        raise FsdError(f"{found}. Cross-entropy needs one more axis, last, with a score per class.")
    elif shape[-1] < data.classes:
        raise FsdError(
            f"{data.network} scores {shape[-1]} classes, but the labels go up to "
            f"{data.classes - 1}. Number the classes from 0, or check --target."
        )


def _require_distance(anchor: Anchor, model: nn.Module, few: Examples, distance: str) -> None:
    """The loss takes the outputs for logits too, whatever the distance."""
    loss = anchor.data.loss
    Distance(distance).require_trained_by(loss)
    of_loss = [] if loss == "squared" else [_DISTANCES[loss]]
    for name in dict.fromkeys([distance, *of_loss]):
        batches = Batches(few if loss == "cross-entropy" else few.inputs, *placement(model))
        try:
            inspect(
                model, batches, InputOptions(name, class_axis=-1 if few.labels.ndim > 1 else None)
            )
        except FsdError as error:
            if name == distance:
                raise
            raise FsdError(
                f"The network's outputs are probabilities, and the {loss} loss would take them for "
                "logits. Have it return logits."
            ) from error


def _require_training(data: TaskSequence, model: nn.Module, few: Examples) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FsdError("All of the network's parameters are frozen, so it cannot be trained.")
    try:
        list(train(model, few, lr=1e-3, batch_size=_TRIAL_ROWS, stops=[1], seed=0, loss=data.loss))
    except Exception as error:
        raise FsdError(f"A training step of {data.network} fails: {describe(error)}") from error
