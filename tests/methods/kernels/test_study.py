import json
from pathlib import Path

import pandas as pd
import pytest
from checkout import ROOT

import hwbed
from hwbed.core.io.documents import read_yaml, yaml_text
from hwbed.methods.kernels import plans
from hwbed.methods.kernels.shipped import shipped

FAULTY = ROOT / "examples/kernels/faulty.yaml"


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"architectures": ["sm_80"]}, 23),
        ({"architectures": ["sm_120"], "shipped": ["quantize", "gemm-w4a16"]}, 15),
    ],
)
def test_the_other_architectures_match_and_move_few_bytes(keys, count, small_cases, shapes_take_turns):
    """`hwbed validate` has its own test: of sm_90, which sums as sm_120 does, and the native products."""
    results = hwbed.run("kernels", overrides=keys | {"backend": "ptx"}, jobs=1)
    assert results.ok and len(results.claims) == 4 and not results.warnings, results.listings
    assert results.overview["kernels"]["architecture"].tolist() == keys["architectures"] * count
    traffic = results.overview["traffic"]
    streaming = traffic[~traffic["kernel"].str.startswith("gemm-w4a4")]
    assert streaming["moved_over_least"].between(1, 1.1).all() and not traffic["bank_conflicts"].any()
    assert "No GPU ran" in results.conclusion


def test_the_reference_results_have_todays_kernels_and_cases():
    stored = pd.read_csv(ROOT / "results/reference/kernels/kernels.csv")
    assert set(stored["result"]) == {"ok"}
    assert set(zip(stored["kernel"], stored["cases"], strict=True)) == {
        (each.name, len(plans.plans(each.task))) for each in shipped()
    }


def test_a_kernel_that_is_right_within_rounding_is_not_called_wrong(tmp_path, small_cases):
    keys = read_yaml(FAULTY.with_name("function.yaml")).data
    keys |= {"source": str(FAULTY.with_name("function.py")), "format": "nvfp4-torchao"}
    (path := tmp_path / "mine.yaml").write_text(yaml_text(keys))
    results = hwbed.run("kernels", overrides={"shipped": [], "kernels": [str(path)]}, jobs=1)
    assert not results.ok and "right only within rounding" in results.headline


def test_a_users_wrong_kernel_fails_the_run_and_is_shown_once(cli, small_cases):
    done = cli(
        "run",
        "kernels",
        "--jobs",
        1,
        "--set",
        "shipped=[]",
        "--set",
        f"kernels=[{FAULTY}]",
        "--set",
        "backend=ptx",
    )
    assert done.status == 1
    for text in (done.out, Path("results/kernels/report.html").read_text(encoding="utf-8")):
        assert text.count("a tie is rounded away") == 1 and "for sm_80, sm_90, sm_120 fails" in text
    assert (pd.read_csv("results/kernels/summary.csv")["mismatches"] > 0).all()
    assert "faulty.cu" in "".join(json.loads(Path("results/kernels/run.json").read_bytes())["inputs"])


def test_nothing_to_check():
    with pytest.raises(hwbed.InputError, match="nothing is left to check"):
        hwbed.run("kernels", overrides={"shipped": []})
