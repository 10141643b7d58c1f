from types import SimpleNamespace

import pytest
import torch

from hwbed.sim.calibration.measure import _identity


@pytest.mark.parametrize(
    ("hip", "capability", "expected"),
    [
        (None, (9, 0), ("hopper", 9.0, False)),
        (None, (10, 3), ("blackwell", 10.3, False)),
        (None, (10, 7), ("blackwell", None, True)),
        ("7.0", (9, 4), ("cdna3", None, False)),
        ("7.0", (9, 5), ("cdna4", None, False)),
        ("7.0", (9, 0), ("cdna3", None, True)),  # an MI250
    ],
)
def test_a_measured_gpu_gets_its_own_vendors_architecture(monkeypatch, hip, capability, expected):
    major, minor = capability
    card = SimpleNamespace(
        name="Card", total_memory=81_090 * 2**20, major=major, minor=minor, L2_cache_size=2**22
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    gpu = _identity("cuda")
    assert (
        gpu.arch.name,
        gpu.compute_capability,
        "stand-in" in gpu.sources.get("architecture", ""),
    ) == expected
    assert (gpu.memory_gb, gpu.memory_bytes) == (80, card.total_memory)
