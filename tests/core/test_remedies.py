import re

import pytest

from hwbed import InputError
from hwbed.core.settings import Because, why_unused
from hwbed.sweep.expand import expand
from hwbed.sweep.read import read

WORKLOAD = {"requests": 50, "rate": 5, "input_tokens": 500, "output_tokens": 50}
SERVING = {"study": "serving", "gpu": "h100-sxm", "model": "qwen3-8b", "workload": WORKLOAD}
UNCACHED = {"engine.enable_prefix_caching": False}


def validated(changes):
    return expand(read(SERVING, changes), is_local=True)


@pytest.mark.parametrize(
    ("fault", "remedy", "mended"),
    [
        (
            UNCACHED | {"workload.shared_prefix": {"tokens": 100}},
            "set engine.enable_prefix_caching to true",
            {"engine.enable_prefix_caching": True},
        ),
        (
            UNCACHED | {"engine.kv_offloading_size": 8},
            "set engine.enable_prefix_caching to true",
            {"engine.enable_prefix_caching": True},
        ),
        ({"router": "round-robin"}, "set `replicas` to 2 or more", {"replicas": 2}),
        ({"scheduler.theta": 0.5}, "set scheduler.name to eb", {"scheduler.name": "eb"}),
        ({"rate": 3}, "belongs under `workload`, as workload.rate", {"rate": None, "workload.rate": 3}),
        ({"engine.replicas": 2}, "belongs at the top", {"engine.replicas": None, "replicas": 2}),
        ({"engine.gpu_memory_utilization": 90}, "For 90%, write 0.9", {"engine.gpu_memory_utilization": 0.9}),
        ({"workload.rate": "10/s"}, "with no unit", {"workload.rate": 10}),
        (
            {"workload.rate": [1, 2]},
            "write `workload.rate: [1, 2]` under `sweep`",
            {"workload.rate": None, "sweep.workload.rate": [1, 2]},
        ),
        ({"gpu": None}, "such as `gpu: h100-sxm`", {"gpu": "h100-sxm"}),
        ({"gpu": "H100 80GB"}, "h100-pcie, h100-sxm", {"gpu": "h100-pcie"}),
    ],
)
def test_the_error_names_a_remedy_that_works(fault, remedy, mended):
    with pytest.raises(InputError, match=re.escape(remedy)):
        validated(fault)
    assert validated({key: value for key, value in (fault | mended).items() if value is not None})


def test_a_reason_is_still_plain_text():
    assert why_unused("there is one die") == "there is one die. Remove it."
    assert Because("there is one die", "add more") == "there is one die"
