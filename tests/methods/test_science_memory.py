"""Sizes that ask for tens of GB are refused in the science and vision studies."""

import pytest

from hwbed import InputError
from hwbed.sweep import expand, read


@pytest.mark.parametrize(
    ("study", "sizes", "key"),
    [
        ("antic", {"flow.size": 30_000}, "flow.size"),
        ("antic", {"flow.refine": 500}, "flow.refine"),
        ("antic", {"binary.size": 1000}, "binary.size"),
        ("antic", {"parts": ["selectors"], "selectors.burst_size": 30_000}, "selectors.burst_size"),
        ("antic", {"codec.width": 40_000}, "codec.width"),
        ("triforces", {"architecture.width": 8192, "architecture.blocks": 16}, "architecture.width"),
        ("triforces", {"generated.train": 10**8}, "generated.train"),
        ("tft-dsg", {"generated.points": 10**7}, "generated.points"),
        ("tft-dsg", {"relations.train": 10**8}, "relations.train"),
        ("tft-dsg", {"network.width": 32_000}, "network.width"),
        ("detailmaster", {"validation.scenes": 10**5}, "validation.scenes"),
    ],
)
def test_a_size_that_cannot_fit_is_refused(study, sizes, key, monkeypatch):
    monkeypatch.setattr(expand, "machine_bytes", lambda: 8 * 10**9)
    with pytest.raises(InputError, match=f"{key}: a cell would need"):
        expand.expand(read.read({"study": study}, sizes))
