"""The replicas that a plan gives each hour of a day."""

import numpy as np
import pytest
from small_plans import L40S, plan

DAY = [1] * 6 + [5] * 4 + [10] * 8 + [5] * 4 + [0] * 2


def test_each_hour_gets_what_a_plan_of_its_own_would_and_start_ups_are_paid_for(drawn):
    results = plan(gpus=[L40S], hourly_load=DAY, startup_minutes=30, currency="$")
    hours, best = results.tables["hour_details"], results.summary.iloc[0]
    low, half, peak, idle = hours["replicas"][[0, 6, 10, 23]]
    assert idle == 1 <= low < half < peak == best["replicas"]
    assert half == plan({"workload.rate": 15}, gpus=[L40S]).summary["replicas"][0]
    paid = 6 * low + 8 * half + 8 * peak + 2 * idle + (peak - idle) / 2
    assert best["hourly_saving"] == pytest.approx(1 - paid / (24 * peak))
    assert f"would save {best['hourly_saving']:.0%}, or $" in results.conclusion
    assert "hours" in {chart.name for chart in results.charts}


def test_a_traces_hours_are_read_from_its_times(tmp_path):
    rng = np.random.default_rng(0)
    times = np.concatenate(
        [3600 * (hour + np.sort(rng.random(count))) for hour, count in ((0, 60), (2, 2500))]
    )
    times[0] = 0
    rows = "".join(f"{each:.3f},16000,10\n" for each in times)
    (tmp_path / "day.csv").write_text("arrival_s,input_tokens,output_tokens\n" + rows)
    results = plan(
        gpus=[L40S], workload={"trace": str(tmp_path / "day.csv")}, targets={"p90_ttft_ms": 12_000}
    )
    hours, fixed = results.tables["hour_details"], results.summary["replicas"][0]
    assert hours["replicas"].tolist() == [1, 1, fixed] and fixed > 1
    assert hours["requests_per_s"].tolist() == pytest.approx([60 / 3600, 0, 2500 / 3600], rel=0.03, abs=0.015)


def test_steady_traffic_has_no_hours():
    results = plan({"workload.rate": 2})
    assert "hour_details" not in results.tables and "by the hour" not in results.conclusion
