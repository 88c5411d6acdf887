"""The user's arrays or images, prepared by a pretrained model's own library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fsdbench.datasets.readers.interface import Array, ReadOptions
from fsdbench.datasets.readers.user_data import UserData, read_data
from fsdbench.datasets.tasks import fingerprint
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.extras import library
from fsdbench.harness.models.pretrained import loading, processor_source


@dataclass(frozen=True)
class ImagePreparation:
    """transformers' image processor, or timm's settings for its transform."""

    processor: Any = None
    settings: dict[str, Any] | None = None

    def whole(self, image: Image.Image, reading: ReadOptions) -> Array:
        """Resized, cropped and normalized; the last as `reading` says, if it does."""
        mean, std = (
            [*values] * (3 // len(values)) for values in (reading.mean or [0], reading.std or [1])
        )
        is_given = bool(reading.mean or reading.std)
        if self.settings is not None:
            settings = self.settings | ({"mean": mean, "std": std} if is_given else {})
            return np.asarray(library("timm").data.create_transform(**settings)(image))
        if not is_given:
            return np.asarray(self._processed([image])[0])
        pixels = self._processed([image], do_normalize=False)[0]
        return np.asarray(
            (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
        )

    def normalized(self, pixels: Tensor) -> Tensor:
        """N×C×H×W in [0, 1], which keep their size."""
        if self.settings is not None:
            mean, std = (torch.tensor(self.settings[n])[:, None, None] for n in ("mean", "std"))
            return (pixels - mean.to(pixels)) / std.to(pixels)
        same = {"do_resize": False, "do_center_crop": False, "input_data_format": "channels_first"}
        return torch.cat(
            [self._processed(list(255 * part), **same) for part in pixels.split(256)]
        ).to(pixels)

    def _processed(self, images: list[Any], **options: Any) -> Tensor:
        try:
            found = self.processor(images, return_tensors="pt", **options)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise FsdError(
                f"The model's image processor fails: {describe(error)}. Save the prepared images "
                "as a .npy file, and give that."
            ) from error
        if found["pixel_values"].ndim != 4:
            raise FsdError(
                "The model's image processor cuts images into pieces. Save its whole batch with "
                "torch.save(dict(batch), ...), and give that file."
            )
        pixels: Tensor = found["pixel_values"]
        return pixels


def image_preparation(name: str, network: nn.Module) -> ImagePreparation | None:
    """None if the model comes without one. An adapter has its base model's."""
    if getattr(network, "pretrained_cfg", None):
        return ImagePreparation(settings=library("timm").data.resolve_data_config(model=network))
    with loading(name):
        takes_images = getattr(network, "main_input_name", None) == "pixel_values"
        if takes_images and (source := processor_source(name)):
            load = library("transformers").AutoImageProcessor.from_pretrained
            return ImagePreparation(load(source[0], revision=source[1]))
    return None


def require_same_values(preparations: Sequence[ImagePreparation]) -> None:
    """Both networks get the same inputs, which must not be on a scale that one has never seen."""
    pixels = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    if any(one.settings and len(one.settings["mean"]) != 3 for one in preparations):
        pixels = pixels[:, :1]
    first, *others = (one.normalized(pixels) for one in preparations)
    if any(one.shape != first.shape or (one - first).abs().max() > 1e-2 for one in others):
        raise FsdError(
            "The models normalize their images differently, and both must get the same inputs. "
            "Say which with --mean and --std."
        )


def read_prepared(
    path: Path, reading: ReadOptions, preparation: ImagePreparation | None, **options: Any
) -> UserData:
    """`read_data` with the model's preparation, in all that the user has given no flag for.

    An array keeps its size. It is normalized only if it holds pixels, and so is not normalized yet.
    """
    if preparation is None:
        return read_data(path, **options, **vars(reading))
    if path.is_dir():
        is_gray = preparation.settings is not None and preparation.settings["input_size"][0] == 1
        reading = replace(reading, color=reading.color or ("gray" if is_gray else "rgb"))
        if not (reading.resize or reading.crop):
            whole, given = preparation.whole, reading
            return read_data(
                path, **options, **vars(reading), prepare=lambda one: whole(one, given)
            )
    stored = read_data(path, **options, **vars(reading))
    inputs = stored.inputs
    if reading.mean or reading.std or inputs.ndim != 4 or inputs.min() < 0 or inputs.max() > 1:
        return stored
    inputs = preparation.normalized(inputs)
    test = None if stored.test_inputs is None else preparation.normalized(stored.test_inputs)
    notes = [note.replace(", with no normalization (--mean, --std)", "") for note in stored.notes]
    return replace(
        stored,
        inputs=inputs,
        test_inputs=test,
        notes=[*notes, "Normalized the pixels as the model's own settings say (--mean, --std)."],
        fingerprint=fingerprint(np.array(stored.fingerprint), inputs[:1].numpy()),
    )
