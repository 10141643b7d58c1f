"""Each study's table names the setting for a doubtful number, and reads it by that setting."""

from pathlib import Path

import pytest

import hwbed

LOG = (
    "input_toks;output_toks;queued_ts;first_token_ts;last_token_ts\n"
    "50;9;1,001;1,101;1,901\n60;9;2,001;2,201;2,801\n"
)
REQUESTS = "configuration;reward;gpu\na;1,251;1\na;2,501;2\nb;1,751;1\n"
RUNS = "k;steps;gradient\n1;100;4,001\n2;100;2,501\n4;100;1,751\n8;100;1,376\n"
CASES = {
    "accuracy": (LOG, lambda file: {"gpu": "l40s", "model": "qwen3-8b", "runs": [file]}),
    "admission": (REQUESTS, lambda file: {"table": file | {"budget": {"gpu": 1}, "horizon": 50}}),
    "moe-top-k": (
        RUNS,
        lambda file: {
            "model": "qwen3-30b-a3b",
            "clusters": [{"gpu": "h200-sxm", "gpus": 8}],
            "ks": [4, 8],
            "logs": file,
        },
    ),
}


@pytest.mark.parametrize("study", CASES)
def test_the_setting_gives_the_clean_files_result(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, keys = CASES[study]

    def run(content, **setting):
        Path("table.csv").write_text(content)
        results = hwbed.run({"study": study, **keys({"file": "table.csv", **setting})})
        assert not results.failures
        return results.conclusion, results.summary.to_csv()

    with pytest.raises(hwbed.InputError, match=r"table\.csv, line 2.*Set `decimal_mark`"):
        run(text)
    assert run(text, decimal_mark="comma") == run(text.replace(",", ".").replace(";", ","))
