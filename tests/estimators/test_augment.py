import pytest
import torch
from expectations import first_probe
from problems import labelled, mlp, moved
from torch import nn

from fsdbench.estimators import Penalty, Unsupported, fit, load
from fsdbench.estimators.statistics.examples import unpack

NAMES = ["coreset", "balanced", "synthetic[steps=2]"]


def cnn():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2 * 14 * 6, 3))


def variants(image):
    """Shifted by up to an eighth of each side, and flipped."""
    wide = nn.functional.pad(image, (1, 1, 2, 2), mode="reflect")
    crops = torch.stack([wide[:, y : y + 16, x : x + 8] for y in range(5) for x in range(3)])
    return torch.cat([crops, crops.flip(3)])


@pytest.mark.parametrize("name", NAMES)
def test_draws_are_all_the_shifts_and_flips_of_the_stored_images(name):
    anchor = cnn()
    summary = fit(name, anchor, torch.rand(40, 3, 16, 8), size=2, samples=800, augment=True)
    probe, allowed = first_probe(summary), torch.cat([*map(variants, unpack(summary.state))])
    matches = (probe.inputs[:, None] == allowed).flatten(2).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()
    torch.testing.assert_close(probe.outputs, anchor(probe.inputs))
    if name == "balanced":
        weights = summary.state["weights"][matches.int().argmax(1) // 30]
        torch.testing.assert_close(probe.weights, weights)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_off_by_default_and_is_saved(name, tmp_path):
    anchor, images = cnn(), torch.rand(40, 3, 16, 8)
    model, plain = moved(anchor), fit(name, anchor, images, size=8)
    assert plain(model) == plain(model)
    summary = fit(name, anchor, images, size=8, augment=True)
    summary.save(tmp_path / "summary")
    assert load(tmp_path / "summary", model)(model) == summary(model) != summary(model)
    assert summary(anchor) == 0 < Penalty(summary, samples=4)(model)


def test_named_inputs_with_the_channels_last():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.rest = cnn()

        def forward(self, pixels, scale):
            seen.append((pixels.movedim(3, 1), scale))
            return self.rest(pixels.movedim(3, 1) / 255) * scale

    seen, image = [], torch.randint(256, (1, 16, 8, 3), dtype=torch.uint8)
    data = {"pixels": image, "scale": torch.full((1, 1), 0.5)}
    model = Named()
    fit("coreset", model, data, input_key=list(data), samples=9, augment=True)(model)
    drawn, scales = seen[-1]
    assert (
        (drawn[:, None] == variants(image[0].movedim(2, 0).float())).flatten(2).all(2).any(1).all()
    )
    assert len(drawn.unique(dim=0)) > 1
    assert (scales == 0.5).all()


def test_what_is_no_image_is_refused_by_the_fit():
    with pytest.raises(Unsupported, match=r"augment needs one image.*\(4,\)"):
        fit("coreset", mlp(4, 3), labelled(), augment=True)
