"""A folder of images, with a subfolder per class if it has labels, read as torchvision would."""

import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fsdbench.datasets.readers import opening
from fsdbench.datasets.readers.interface import Array, RawData, ReadOptions, listed
from fsdbench.estimators import FsdError

Prepare: TypeAlias = Callable[[Image.Image], Array]

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif"}
_UNREAD = {".avif", ".heic", ".heif", ".jxl", ".jp2", ".jfif", ".jpe", ".pbm", ".pnm", ".dcm"}
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP", "GIF")
_SYSTEM_FILES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
_TEST_SPLITS = ("test", "val", "valid", "validation")
_GRAY = ("1", "L", "LA")


class _Header(NamedTuple):
    path: Path
    size: tuple[int, int]
    """Height and width, after any rotation."""
    mode: str
    rotated: bool


def read_image_folder(folder: Path, options: ReadOptions, prepare: Prepare | None) -> RawData:
    notes: list[str] = []
    others: list[Path] = []
    splits = [_list_split(root, others) for root in _split_folders(folder, notes)]
    classes = [set(() if labels is None else labels.tolist()) for _, labels in splits]
    if classes[0] and (unknown := sorted(classes[-1] - classes[0])):
        raise FsdError(f"{folder} has test images of {listed(unknown)}, but no training images.")
    if unread := [path for path in others if path.suffix.lower() in _UNREAD]:
        raise FsdError(f"{unread[0]} is an image of a kind that is not read. Save it as PNG.")
    if others:
        names = listed([path.relative_to(folder) for path in others], 4)
        notes.append(f"Skipped {len(others)} files that are no images: {names}.")
    headers = [[_read_header(path, options) for path in paths] for paths, _ in splits]
    every = [header for split in headers for header in split]
    shape: tuple[int, ...]
    if prepare is None:
        mode = _common_mode(every, options, notes)
        shape = (3 if mode == "RGB" else 1, *_common_size(every, options, notes))
        dtype: np.dtype[Any] = np.dtype(np.uint16 if mode == "I" else np.uint8)
        read = partial(_read_pixels, mode=mode, options=options)
    else:
        options.refuse("images that the model's own settings prepare", "resize", "crop", "values")
        # Image processors drop transparency too.
        options = replace(options, color=options.color or "rgb", alpha=options.alpha or "drop")
        if deep := [header.path for header in every if header.mode == "I"]:
            raise FsdError(
                f"{deep[0]} has 16 bits a pixel, and the model's image settings are for 8. Save "
                "the images with 8 bits, or the network's inputs as .npy."
            )
        mode = _common_mode(every, options, notes)
        read = partial(_read_prepared, mode=mode, options=options, prepare=prepare)
        first = read(every[0])
        shape, dtype = first.shape, np.promote_types(first.dtype, np.float32)
    opening.require_room(folder, (len(every), *shape), dtype.itemsize)
    if rotated := sum(header.rotated for header in every):
        verb = "Applied" if options.exif == "apply" else "Ignored"
        notes.append(f"{verb} the EXIF orientation of {rotated} images.")
    arrays = []
    for split in headers:
        arrays.append(np.empty((len(split), *shape), dtype))
        for row, header in enumerate(split):
            if (pixels := read(header)).shape != shape:
                raise FsdError(
                    f"Once prepared, {header.path} has the shape {pixels.shape}, and "
                    f"{every[0].path} has {shape}. Give them one size, as with --resize 224,224."
                )
            arrays[-1][row] = pixels
    stored = RawData("prepared" if prepare else "images", arrays[0], splits[0][1], notes=notes)
    if len(splits) > 1:
        stored.test_inputs, stored.test_labels = arrays[1], splits[1][1]
    return stored


def _entries(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise FsdError(f"Cannot read {folder}: {error.strerror}.") from error
    return [
        path for path in paths if not path.name.startswith(".") and path.name not in _SYSTEM_FILES
    ]


def _split_folders(folder: Path, notes: list[str]) -> list[Path]:
    """`train` and `test` are splits, not two classes."""
    named = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    train = named.get("train") or named.get("training")
    tests = [named[name] for name in (*_TEST_SPLITS, "testing") if name in named]
    # Alone among other folders, `train` is a class of vehicles.
    if train is None or (not tests and len(named) > 1):
        return [folder]
    notes.append(f"Took {train.name!r} as the training split.")
    if tests:
        notes.append(f"Took {tests[0].name!r} as the test split.")
    if unused := [path.name for path in named.values() if path not in (train, *tests[:1])]:
        notes.append(f"Did not use {listed(unused)}.")
    return [train, *tests[:1]]


def _list_split(root: Path, others: list[Path]) -> tuple[list[Path], Array | None]:
    """The images in order of their names, and each one's class. Other files go into `others`."""
    paths: list[Path] = []
    empty: list[Path] = []

    def walk(folder: Path, above: set[Path]) -> None:
        if folder.resolve() in above:
            raise FsdError(f"{folder} links back to a folder that holds it.")
        entries = _entries(folder)
        for path in (path for path in entries if not path.is_dir()):
            (paths if path.suffix.lower() in _SUFFIXES else others).append(path)
        if len(paths) > opening.MAX_IMAGES:
            raise FsdError(f"{root} holds more than {opening.MAX_IMAGES:,} images, the limit.")
        for path in filter(Path.is_dir, entries):
            count = len(paths)
            walk(path, above | {folder.resolve()})
            if folder == root and len(paths) == count:
                empty.append(path)

    walk(root, set())
    if not paths:
        files = f" To read a file such as {others[0].name!r}, name that file." if others else ""
        raise FsdError(f"The folder {root} holds no images.{files}")
    loose = [path for path in paths if path.parent == root]
    if len(loose) == len(paths):
        return paths, None
    if loose:
        raise FsdError(f"{loose[0]} lies beside the class folders. Move it into one, or away.")
    if empty:
        # Leaving it out would shift the numbers of the classes after it.
        raise FsdError(f"The class folder {empty[0]} holds no images. Fill or remove it.")
    return paths, np.array([path.relative_to(root).parts[0] for path in paths])


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is rotated.
            with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
                yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise FsdError(f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels, the limit.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise FsdError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error


def _read_header(path: Path, options: ReadOptions) -> _Header:
    with _opened(path) as image:
        # Phones add a preview or a depth map to a JPEG, which makes it an MPO.
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            raise FsdError(f"{path} holds several frames. Save each as an image, or all as .npy.")
        sixteen = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        if image.mode in ("I", "F") and not sixteen:
            raise FsdError(f"{path} has 32-bit pixels, whose scale is unknown. Save them as .npy.")
        # The base class's method, because PNG's own decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        # Pillow always turns a TIFF, so there is only one way to read it.
        rotated = orientation in range(2, 9) and image.format != "TIFF"
        if rotated and options.exif is None:
            raise FsdError(
                f"{path} records a rotation (EXIF). Viewers apply it, and torchvision's "
                "ImageFolder does not. Say what training did: --exif apply or --exif ignore."
            )
        sideways = rotated and options.exif == "apply" and orientation in range(5, 9)
        size = image.size if sideways else (image.height, image.width)
        if not sixteen and _has_deep_channels(image):
            raise FsdError(
                f"{path} has several channels of over 8 bits, which Pillow would cut to 8. Save "
                "the images as one .npy of uint16, or with 8 bits if training read them so."
            )
        return _Header(path, size, "I" if sixteen else image.mode, rotated)


def _has_deep_channels(image: ImageFile.ImageFile) -> bool:
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    # A decoder's arguments have PNG's stored layout, such as "RGB;16B", or PPM's maximum.
    arguments = image.tile[0][3] if image.tile else None
    if image.format == "PPM":
        return (
            isinstance(arguments, tuple) and isinstance(arguments[-1], int) and arguments[-1] > 255
        )
    return image.format == "PNG" and ";16" in str(arguments)


def _common_mode(headers: list[_Header], options: ReadOptions, notes: list[str]) -> str:
    deep = [header for header in headers if header.mode == "I"]
    if deep and (len(deep) < len(headers) or options.color == "rgb"):
        other = next((f"{h.path} has 8" for h in headers if h.mode != "I"), "--color rgb needs 8")
        raise FsdError(f"{deep[0].path} has 16 bits a pixel, and {other}. Save them all alike.")
    if deep:
        return "I"
    gray = all(header.mode in _GRAY for header in headers)
    mode = {"gray": "L", "rgb": "RGB", None: "L" if gray else "RGB"}[options.color]
    converted = sorted({header.mode for header in headers} - {mode})
    notes.append(
        f"Read {len(headers):,} images as {'RGB' if mode == 'RGB' else 'gray'} (--color)"
        + (f", converting those of mode {', '.join(converted)}." if converted else ".")
    )
    return mode


def _common_size(headers: list[_Header], options: ReadOptions, notes: list[str]) -> tuple[int, int]:
    sizes = {_resized(header.size, options.resize): header for header in reversed(headers)}
    if options.resize:
        notes.append(f"Resized the images to {'×'.join(map(str, options.resize))}, bilinearly.")
    for (height, width), header in sizes.items():
        opening.require_room(header.path, (3, height, width), 1)
        if options.crop and (height < options.crop[0] or width < options.crop[-1]):
            raise FsdError(f"{header.path} is {height}×{width}, too small for --crop.")
    if options.crop:
        notes.append(f"Cropped their centres to {options.crop[0]}×{options.crop[-1]}.")
        return options.crop[0], options.crop[-1]
    if len(sizes) > 1:
        shown = [f"{header.path} is {h}×{w}" for (h, w), header in list(sizes.items())[:2]]
        raise FsdError(
            f"The images differ in size: {' and '.join(shown)}. Pass what training used, such as "
            "--resize 32,32 or --resize 256 --crop 224."
        )
    return next(iter(sizes))


def _resized(size: tuple[int, int], wanted: Sequence[int]) -> tuple[int, int]:
    """As torchvision's `Resize`: one number is the shorter side."""
    if len(wanted) == 1:
        return wanted[0] * size[0] // min(size), wanted[0] * size[1] // min(size)
    return (wanted[0], wanted[1]) if wanted else size


def _read_image(header: _Header, mode: str, options: ReadOptions) -> Image.Image:
    with _opened(header.path) as stored:
        turns = header.rotated and options.exif == "apply"
        image = ImageOps.exif_transpose(stored) if turns else stored
        if mode == "I" or options.alpha == "drop" or not image.has_transparency_data:
            return image.convert(mode)
        layer = image.convert("RGBA")
    if options.alpha is None and np.asarray(layer.getchannel("A")).min() < 255:
        raise FsdError(
            f"{header.path} has transparent pixels. Say what training did: --alpha drop keeps the "
            "colours beneath, as torchvision's ImageFolder does; --alpha white or --alpha black "
            "puts the image on that background."
        )
    background = Image.new("RGBA", layer.size, options.alpha or "black")
    return Image.alpha_composite(background, layer).convert(mode)


def _read_prepared(header: _Header, mode: str, options: ReadOptions, prepare: Prepare) -> Array:
    return np.asarray(prepare(_read_image(header, mode, options)))


def _read_pixels(header: _Header, mode: str, options: ReadOptions) -> Array:
    image = _read_image(header, mode, options)
    height, width = _resized(header.size, options.resize)
    if options.resize:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1)
    if not options.crop:
        return pixels
    top, left = round((height - options.crop[0]) / 2), round((width - options.crop[-1]) / 2)
    return pixels[:, top : top + options.crop[0], left : left + options.crop[-1]]
