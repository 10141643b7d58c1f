"""TFT and DSG alone, against their formulas and torch's own attention."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from hwbed.core.errors import InputError
from hwbed.methods import tft_dsg
from hwbed.methods.tft_dsg.relations import handcrafted
from hwbed.methods.tft_dsg.study import exact, relation_task
from hwbed.methods.tft_dsg.study.settings import BOTH, COSINE, SINE, RelationTable


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_the_symmetries_hold():
    found = exact.checks()
    assert len(found) == 13
    assert [each.statement for each in found if each.verdict != "holds"] == []


def test_the_checks_catch_a_phase(monkeypatch):
    def shifted(self, vectors):
        angles = 2 * math.pi * vectors @ self.basis.T + 0.3
        return angles.cos(), angles.sin()

    monkeypatch.setattr(tft_dsg.SpectralGeometry, "_waves", shifted)
    assert exact.checks()[0].verdict == "fails"


def test_a_quarter_of_a_cycle():
    geometry = tft_dsg.SpectralGeometry(frequencies=1)
    geometry.basis.data = torch.tensor([[0.25, 0, 0]])
    s, a = geometry(torch.tensor([[1.0, 5, 2], [0, 0, 0]]))
    torch.testing.assert_close(s[..., 0], torch.eye(2))
    torch.testing.assert_close(a[..., 0], torch.tensor([[0.0, 1], [-1, 0]]))


def test_the_handcrafted_five():
    expected = torch.tensor([[13, 12 / 13, 5 / 13, 4 / 5, 3 / 5]])
    torch.testing.assert_close(handcrafted(torch.tensor([[3.0, 4, 12]])), expected)


def test_handcrafted_relations_in_float16_are_close_to_float32():
    attention = tft_dsg.RelationAttention(8, 8, relations="handcrafted")
    inputs = torch.randn(1, 5, 8), torch.rand(1, 5, 3), torch.randn(1, 8)
    expected = attention(*inputs)
    found = attention.half()(*(each.half() for each in inputs))
    torch.testing.assert_close(found, expected.half(), atol=0.01, rtol=0)


@pytest.mark.parametrize("relations", ["spectral", "handcrafted", "none"])
def test_relation_attention_is_torchs_with_a_bias(relations):
    ours = tft_dsg.RelationAttention(8, 6, heads=2, relations=relations, frequencies=5)
    tokens, places, sentence = torch.randn(1, 4, 8), 3 * torch.randn(1, 4, 3), torch.randn(1, 6)
    bias = torch.zeros(2, 4, 4)
    for head, i, j in np.ndindex(2, 4, 4):
        delta = places[0, i] - places[0, j]
        if relations == "spectral":
            u, v = ours.steer(sentence).view(2, 2, 5)[:, head]
            angles = 2 * math.pi * ours.geometry.basis @ delta
            bias[head, i, j] = u @ angles.cos() + v @ angles.sin()
        elif relations == "handcrafted":
            weights = ours.steer(tokens[0, i] + ours.sentence(sentence[0])).view(2, 6)[head]
            bias[head, i, j] = functional.logsigmoid(weights[:5] @ handcrafted(delta) + weights[5])
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias, theirs.out_proj = *ours.project.parameters(), ours.out
    expected = theirs(tokens, tokens, tokens, attn_mask=bias)[0]
    torch.testing.assert_close(ours(tokens, places, sentence), expected)
    torch.testing.assert_close(ours(tokens, places.double() + 1e6, sentence), expected)

    padded = [functional.pad(each, (0, 0, 0, 2), value=math.nan) for each in (tokens, places)]
    found = ours(*padded, sentence, torch.tensor([[1, 1, 1, 1, 0, 0]]))[:, :4]
    torch.testing.assert_close(found, expected)
    found.sum().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in ours.parameters())


def test_tuning_follows_its_formula_and_ignores_padding():
    tuning, visual, text = tft_dsg.TextAwareTuning(16, 6), torch.randn(2, 3, 5, 16), torch.randn(2, 4, 6)
    assert torch.equal(tuning(visual, text), visual)
    tuning.up.weight.data.normal_()
    z, words = (
        functional.layer_norm(visual, [16]) @ tuning.down.weight.T,
        (text @ tuning.text.weight.T)[:, None],
    )
    assert z.shape[-1] == 4
    expected = (
        visual
        + functional.gelu(z + functional.scaled_dot_product_attention(z, words, words)) @ tuning.up.weight.T
    )
    padded = functional.pad(text, (0, 0, 1, 0), value=math.nan)
    torch.testing.assert_close(tuning(visual, padded, padded.isfinite().all(-1)), expected)


def test_the_modules_run_in_bf16_and_on_another_device():
    for device in ("cpu", "meta"):
        tuning, attention = (
            tft_dsg.TextAwareTuning(8, 8).to(device),
            tft_dsg.RelationAttention(8, 8).to(device),
        )
        tokens, mask = torch.randn(2, 5, 8, device=device), torch.ones(2, 5, device=device)
        with torch.autocast("cpu", torch.bfloat16):
            found = attention(tuning(tokens, tokens, mask), tokens[..., :3], tokens[:, 0], mask)
        assert (found.shape, found.device.type) == ((2, 5, 8), device)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tft_dsg.TextAwareTuning(4, 8)(x, x), r"visual must have the shape \[batch, ..., 4\]"),
        (lambda x: tft_dsg.TextAwareTuning(8, 8)(x, x[:1]), r"text must have the shape \[2, words, 8\]"),
        (lambda x: tft_dsg.TextAwareTuning(8, 8)(x, x, torch.zeros(2, 5)), "all padding"),
        (lambda x: tft_dsg.RelationAttention(8, 8)(x, x, x[:, 0]), "positions must"),
        (lambda x: tft_dsg.RelationAttention(8, 8, heads=3), "multiple of heads"),
        (lambda x: tft_dsg.RelationAttention(8, 8, relations="spectrum"), "Did you mean 'spectral'"),
        (lambda x: tft_dsg.SpectralGeometry(sigma=0), "sigma"),
        (lambda x: tft_dsg.box_iou([[1, 1, 1], [0, 0, 0]], np.zeros((2, 3))), "lowest and highest"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(2, 5, 8))


def test_box_overlaps():
    cube = np.array([[0, 0, 0], [1, 1, 1]])
    others = [cube + np.array([0.5, 0, 0]), cube, cube + 2, cube / 2, 0 * cube]
    assert tft_dsg.box_iou(cube, others) == pytest.approx([1 / 3, 1, 0, 1 / 8, 0])


def test_the_relation_table():
    def row(features):
        return relation_task.accuracies(
            features, RelationTable(test=2000, steps=200), np.random.default_rng(0), "cpu", lambda _: None
        )

    cosine, sine = row(COSINE), row(SINE)
    assert row(BOTH)["all"] >= 95
    assert cosine["direction"] <= 45 < 95 <= cosine["near_far"]
    assert sine["near_far"] <= 45 < 95 <= sine["direction"]
