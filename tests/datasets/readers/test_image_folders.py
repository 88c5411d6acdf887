import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from fsdbench.datasets.readers import opening
from fsdbench.datasets.readers.user_data import read_data
from fsdbench.estimators import FsdError

PIXELS = np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype=np.uint8)
SCALED = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def write(path, pixels=PIXELS, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, **options)


@pytest.mark.parametrize("options", [{"resize": [6, 7]}, {"resize": [7], "crop": [4]}])
def test_mixed_sizes_and_modes_come_out_as_from_torchvision(tmp_path, options):
    from torchvision import datasets, transforms

    for number, mode in enumerate(["RGB", "L", "RGBA", "P", "1"]):
        pixels = np.tile(PIXELS, (1 + number, 2, 1))
        write(tmp_path / ["dog", "cat", "10", "9"][number % 4] / f"{number}.png", pixels, mode)
    write(tmp_path / "cat" / "deeper" / "a.JPG", mode="CMYK")
    with pytest.raises(FsdError, match=r"differ in size.*--resize"):
        read_data(tmp_path)
    steps = [transforms.Resize(options["resize"])]
    steps += [transforms.CenterCrop(side) for side in options.get("crop", ())]
    theirs = datasets.ImageFolder(tmp_path, transforms.Compose([*steps, transforms.ToTensor()]))
    data = read_data(tmp_path, **options)
    assert torch.equal(data.inputs, torch.stack([image for image, _ in theirs]))
    assert data.labels.tolist() == theirs.targets
    for words in ("'10', '9', 'cat', 'dog'", "CMYK", "by 255"):
        assert words in " ".join(data.notes)


def test_hidden_and_other_files_are_no_examples(tmp_path):
    write(tmp_path / "a.png")
    write(tmp_path / ".ipynb_checkpoints" / "a.png")
    write(tmp_path / "__MACOSX" / "a.png")
    for name in ("._a.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_bytes(b"\0")
    data = read_data(tmp_path)
    assert torch.equal(data.inputs, SCALED[None])
    assert data.labels is None
    assert "Skipped 1 files that are no images: 'notes.txt'." in data.notes


def test_train_and_test_are_splits_but_a_train_among_vehicles_is_a_class(tmp_path):
    for name in ("split/train/a", "split/train/b", "split/test/b", "all/car", "all/train"):
        write(tmp_path / name / "0.png")
    data = read_data(tmp_path / "split")
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([0, 1], [1])
    assert read_data(tmp_path / "all").labels.tolist() == [0, 1]


def test_gray_has_one_channel_unless_asked(tmp_path):
    write(tmp_path / "a.png", PIXELS[..., 0])
    assert torch.equal(read_data(tmp_path).inputs, SCALED[None, :1])
    assert torch.equal(read_data(tmp_path, color="rgb").inputs, SCALED[None, [0, 0, 0]])


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_not_clipped(tmp_path, suffix):
    write(tmp_path / f"a.{suffix}", PIXELS[..., 0] * np.uint16(257))
    torch.testing.assert_close(read_data(tmp_path).inputs, SCALED[None, :1])
    write(tmp_path / "b.png", PIXELS[..., 0])
    with pytest.raises(FsdError, match=r"16 bits a pixel, and .*b.png has 8"):
        read_data(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_a_recorded_rotation_needs_a_choice(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    write(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    with pytest.raises(FsdError, match="--exif apply or --exif ignore"):
        read_data(tmp_path)
    assert torch.equal(read_data(tmp_path, exif="ignore").inputs[0], SCALED)
    assert torch.equal(read_data(tmp_path, exif="apply").inputs[0], SCALED.rot90(-1, (1, 2)))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_tiff_is_turned_as_pillow_turns_it(tmp_path, mode):
    write(tmp_path / "a.tif", mode=mode, tiffinfo={274: 6})
    assert torch.equal(read_data(tmp_path).inputs[0], SCALED.rot90(-1, (1, 2)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda image: image.write_bytes(image.read_bytes()[:80]), r"a.png: .*truncated"),
        (lambda image: image.write_text("<html>"), "Cannot read the image .*a.png"),
        (lambda image: image.with_name("b.HEIC").touch(), "b.HEIC .* Save it as PNG"),
        (lambda image: image.unlink(), "holds no images"),
        (lambda image: write(image.parent.parent / "b.png"), "b.png lies beside"),
        (lambda image: (image.parent.parent / "bird").mkdir(), "bird holds no images"),
        (lambda image: (image.parent / "up").symlink_to(image.parent), "links back"),
        (lambda image: write(image.with_name("b.tif"), mode="F"), "32-bit"),
        (
            lambda image: write(image, save_all=True, append_images=[Image.new("RGB", (8, 5))]),
            "several frames",
        ),
    ],
)
def test_a_fault_is_named(tmp_path, spoil, message):
    write(tmp_path / "cat" / "a.png")
    spoil(tmp_path / "cat" / "a.png")
    with pytest.raises(FsdError, match=message):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("owner", "limit", "value"),
    [(opening, "MAX_VALUES", 239), (opening, "MAX_IMAGES", 1), (Image, "MAX_IMAGE_PIXELS", 39)],
)
def test_limits_act_before_any_image_is_decoded(tmp_path, monkeypatch, owner, limit, value):
    for name in ("a.png", "b.png"):
        write(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:80])
    monkeypatch.setattr(owner, limit, value)
    with pytest.raises(FsdError, match="the limit"):
        read_data(tmp_path)


def test_a_png_of_48_bits_is_refused(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = b"".join(b"\0" + row.tobytes() for row in (PIXELS.astype("u2") * 257).astype(">u2"))
    parts = {b"IHDR": struct.pack(">IIBBBBB", 8, 5, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(rows)}
    content = b"".join(chunk(*part) for part in (*parts.items(), (b"IEND", b"")))
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    with pytest.raises(FsdError, match=r"deep.png has several channels of over 8 bits.*\.npy"):
        read_data(tmp_path)
    np.save(tmp_path / "all.npy", PIXELS[None].astype("u2") * 257)
    torch.testing.assert_close(
        read_data(tmp_path / "all.npy", values="pixels").inputs, SCALED[None]
    )


@pytest.mark.parametrize("maximum", [1023, 65535])
def test_a_deep_ppm_is_refused(tmp_path, maximum):
    (tmp_path / "a.ppm").write_bytes(b"P6 8 5 %d\n" % maximum + PIXELS.astype(">u2").tobytes())
    with pytest.raises(FsdError, match="over 8 bits"):
        read_data(tmp_path)


def test_transparency_needs_a_choice(tmp_path):
    alpha = np.full((5, 8, 1), 255, np.uint8)
    alpha[0] = 0
    write(tmp_path / "a.png", np.dstack([PIXELS, alpha]))
    with pytest.raises(FsdError, match=r"a.png has transparent pixels.*--alpha"):
        read_data(tmp_path)
    for choice, top in (("drop", SCALED[:, 0]), ("white", 1), ("black", 0)):
        expected = SCALED.clone()
        expected[:, 0] = top
        assert torch.equal(read_data(tmp_path, alpha=choice).inputs[0], expected)


def prepare(image):
    return np.atleast_3d(image).transpose(2, 0, 1) * np.float32(2) - 300


def test_a_prepared_image_is_the_input_as_it_is(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write(tmp_path / "cat" / "a.png", PIXELS[:3, :, 0], exif=exif)
    turned = torch.from_numpy(PIXELS[:3, :, 0] * np.float32(2) - 300).rot90(-1)
    for color, channels in ((None, 3), ("gray", 1)):
        data = read_data(tmp_path, prepare=prepare, exif="apply", color=color, mean=[0.5])
        assert torch.equal(data.inputs, turned.expand(1, channels, 8, 3))
    np.save(tmp_path / "a.npy", [[0.5]])
    assert read_data(tmp_path / "a.npy", prepare=prepare).inputs.tolist() == [[0.5]]


def test_what_cannot_be_prepared_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "a.png")
    write(tmp_path / "b.png", PIXELS[:4])
    with pytest.raises(FsdError, match=r"b.png has the shape \(3, 4, 8\).*--resize"):
        read_data(tmp_path, prepare=prepare)
    monkeypatch.setattr(opening, "MAX_VALUES", 239)
    with pytest.raises(FsdError, match="the limit"):
        read_data(tmp_path, prepare=prepare)
    write(tmp_path / "b.png", PIXELS[..., 0] * np.uint16(257))
    with pytest.raises(FsdError, match=r"b.png has 16 bits"):
        read_data(tmp_path, prepare=prepare)
