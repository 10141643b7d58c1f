"""What the page may ask for, and what it opens on. Each job runs here as it does in a worker."""

import asyncio
import json
import shutil

import psutil
import pytest
from checkout import ROOT

import hwbed
from hwbed import InputError, catalog
from hwbed.core.io.documents import parse_yaml, read_yaml
from hwbed.core.models.catalog import shipped_config
from hwbed.core.settings import settings_in
from hwbed.core.study import unwatched
from hwbed.explorer import files, job, lanes
from hwbed.explorer.allowed import PLAN, SETUP, AnyKeys, Block, ListOf
from hwbed.explorer.files import Files
from hwbed.explorer.gate import Gate
from hwbed.explorer.job import Job
from hwbed.explorer.jobs import plan, sweep
from hwbed.explorer.opening import opening
from hwbed.explorer.setups import changed
from hwbed.explorer.worker import LONG, QUICK, Call, perform
from hwbed.serving.plan.settings import Plan
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.server.settings import Engine

SMALL = {
    "gpu": {"base": "h100-sxm"},
    "model": "qwen3-0.6b",
    "workload": {"requests": 30, "rate": 5, "input_tokens": {"fixed": 50}, "output_tokens": {"fixed": 5}},
}
TRACE = "input_tokens,output_tokens\n10,2\n20,3\n"


@pytest.fixture
def gate(tmp_path, monkeypatch):
    (empty := tmp_path / "server/empty").mkdir(parents=True)
    monkeypatch.chdir(empty)
    return Gate(Files(empty.parent))


def ask(gate, name, **request):
    return json.loads(perform(Call(name, request, gate, gate.files.folder / "stop"), unwatched))


def upload(gate, name, *texts):
    async def content():
        for text in texts:
            yield text.encode()

    return asyncio.run(gate.files.upload(name, content()))


def naming_paths(folder):
    """Return changes that name a good file or good code, each of which `hwbed run` would take."""
    (config := folder / "model/config.json").parent.mkdir()
    config.write_text(json.dumps(shipped_config("qwen3-0.6b")))
    (profile := folder / "gpu.yaml").write_text("base: l4\nname: mine\n")
    (trace := folder / "trace.csv").write_text(TRACE)
    (code := folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    models = [str(config), str(config.parent), "../../model", "a/b@../../../../model", f"a/b@{config}"]
    return [
        *({"model": name} for name in models),
        {"gpu": {"base": str(profile)}},
        {"gpu": {"base": "file:0123456789abcdef/../../../gpu.yaml"}},
        {"workload": {"trace": str(trace)}},
        {"workload": {"trace": {"tokenizer": str(config.parent)}}},
        {"scheduler": f"{code}:decide"},
        {"scheduler": {"name": "pd", "prefill": {"gpu": str(profile)}}},
        {"engine": {"speculative_config": {"method": "draft_model", "model": str(config)}}},
        {"engine": {"speculative_config": json.dumps({"model": str(config)})}},
        {"engine.speculative_config.model": str(config)},
        {"sweep": {"model": [str(config)]}},
        {"study": "ace", "own": {"environment": f"{code}:make"}},
    ]


@pytest.mark.parametrize("name", sorted({*QUICK, *LONG} - {"command"}))
def test_no_job_takes_a_path_or_code(name, gate, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "read", lambda *arguments: pytest.fail("it reached a study"))
    more = {"of": "overview", "key": "replicas", "values": [1, 2], "rivals": "alone", "metric": "p99_ttft_ms"}
    for changes in naming_paths(tmp_path):
        setup = changed(SMALL, changes)
        error = ask(gate, name, setup=setup, pins=[{"name": "a", "setup": setup}], **more)["error"]
        assert next(iter(changes)) in error["key"], error
    assert not (tmp_path / "ran").exists()


def test_nor_does_a_plans_search_or_a_sweeps_key(gate, tmp_path):
    for asked in ({"search": {"scheduler": ["a.py:b"]}}, {"gpus": [{"gpu": "../a.yaml"}]}):
        assert ask(gate, "plan", setup=SMALL, plan=asked)["error"]["message"].count("page") == 1
    request = {"setup": SMALL, "rivals": "alone", "metric": "p99_ttft_ms"}
    for key, values in (("model", [1, 2]), ("scheduler.name", [1, 2]), ("replicas", ["a.py:b", 2])):
        assert ask(gate, "sweep", key=key, values=values, **request)["error"]["key"].startswith("axis")


def test_a_pasted_command_reads_no_file_and_runs_nothing(gate, tmp_path):
    naming_paths(tmp_path)
    (tmp_path / "server.yaml").write_text("max-num-seqs: 77\n")
    text = f"touch {tmp_path}/ran; vllm serve {tmp_path}/model --config {tmp_path}/server.yaml -tp 2"
    answer = ask(gate, "command", text=text, setup=SMALL)["answer"]
    assert answer["setup"]["engine"] == {"tensor_parallel_size": 2}
    assert any("was not read" in note for note in answer["notes"])
    assert "reads no path" in ask(gate, "overview", setup=answer["setup"])["error"]["message"]
    assert not (tmp_path / "ran").exists()


def test_a_pasted_hub_id_is_left_for_the_page_to_fetch(gate):
    answer = ask(gate, "command", text="vllm serve some/model", setup=SMALL)["answer"]
    assert answer["setup"] == SMALL | {"model": "some/model", "stack": "vllm"}
    assert not [note for note in answer["notes"] if "hwbed run" in note]


def test_every_rule_is_for_a_real_key_and_every_engine_key_has_one():
    def strays(rule, model):
        while isinstance(rule, ListOf | AnyKeys):
            rule = rule.rule
        for name, inner in rule.rules.items() if isinstance(rule, Block) and model else ():
            if name in model.model_fields:
                yield from strays(inner, settings_in(model.model_fields[name].annotation))
            else:
                yield name

    assert {*strays(SETUP, Serving), *strays(PLAN, Plan)} == {"seed", "repeats"}
    assert SETUP.rules["engine"].rules.keys() == Engine.model_fields.keys()


def test_the_command_lines_files_and_code_may_be_used_and_no_others(gate, tmp_path):
    naming_paths(tmp_path)
    shutil.copy(ROOT / "examples/policies/patient.py", tmp_path)
    keys = "gpu: gpu.yaml\nmodel: model\nscheduler: patient.py:decide\nworkload: {trace: trace.csv}\n"
    (scenario := tmp_path / "own.yaml").write_text(f"study: serving\n{keys}")
    start = opening(str(scenario), gate)
    assert str(tmp_path) not in json.dumps(start)
    setup = start["state"]["setup"]
    (exported := tmp_path / "server/out.yaml").write_text(ask(gate, "export", setup=setup)["answer"]["yaml"])
    assert read_yaml(exported).data == {
        "study": "serving",
        **{"gpu": str(tmp_path / "gpu.yaml"), "model": str(tmp_path / "model")},
        **{"scheduler": f"{tmp_path}/patient.py:decide", "workload": {"trace": str(tmp_path / "trace.csv")}},
    }
    for name in ("patient.py:Plan", "mine.py:decide", f"{tmp_path}/patient.py:decide"):
        assert "runs no code" in ask(gate, "overview", setup=setup | {"scheduler": name})["error"]["message"]


@pytest.mark.parametrize("name", [None, *catalog.shipped_scenarios()])
def test_it_opens_a_shipped_scenario_or_says_why_not(name, gate):
    study = read_yaml(catalog.shipped_scenarios()[name or "serving"]).data["study"]
    if study not in ("serving", "compare", "plan"):
        with pytest.raises(InputError, match=f"this is of {study}"):
            opening(name, gate)
        return
    state = opening(name, gate)["state"]
    asked = Job({"setup": state["setup"]}, gate, gate.files.folder / "stop", unwatched)
    scenario = {"study": "serving", **state["setup"]}
    if study == "compare":
        request = {"metric": "output_throughput", "pins": state["pins"]} | state["sweep"]
        scenario = sweep.scenario(Job(request, gate, asked.stop_file, unwatched))
        assert scenario["options"].keys() == {pin["name"] for pin in state["pins"]}
    assert asked.sweep(scenario).planned


def test_a_plan_keeps_what_its_scenario_fixes(gate, tmp_path):
    given = SMALL | {"study": "plan", "targets": {"p99_ttft_ms": 500}, "hourly_load": [1] * 23 + [2]}
    given |= {"engine": {"tensor_parallel_size": 2, "quantization": "fp8"}, "router": "round-robin"}
    given["gpus"] = [{"gpu": given.pop("gpu"), "price_per_hour": 2, "rented_in": 8}]
    (path := tmp_path / "plan.yaml").write_text(json.dumps(given))
    state = opening(str(path), gate)["state"]
    offers = [{"gpu": gpu} | state["prices"][gpu["base"]] for gpu in state["plan"]["gpus"]]
    request = {"setup": state["setup"], "plan": state["plan"] | {"gpus": offers}}
    assert plan.scenario(Job(request, gate, path, unwatched)) == given | {
        "engine": {"quantization": "fp8"},
        "search": {"tensor_parallel_size": [2]},
    }


def test_repeats_are_averaged_as_by_the_command(gate):
    setup = changed(SMALL, {"repeats": 3, "workload": {"requests": 200}})
    point = ask(gate, "load-curve", setup=setup)["answer"]["points"][2]
    setup = changed(setup, {"workload": {"rate": point["load"]}})
    rows = hwbed.run({"study": "serving", **setup}).summary
    for figures in (point["figures"], ask(gate, "overview", setup=setup)["answer"]["figures"]):
        assert figures["p99_ttft_ms"]["value"] == pytest.approx(rows["p99_ttft_ms"].mean(), rel=1e-12)


def test_an_overloaded_pin_is_not_the_cheapest(gate):
    busy = changed(
        SMALL, {"model": "qwen3-8b", "workload": {"requests": 500, "input_tokens": {"fixed": 2000}}}
    )
    pins = [{"setup": busy | {"gpu": gpu}, "price": price} for gpu, price in (("l4", 0.01), ("b200-sxm", 6))]
    answer = ask(gate, "pins", pins=pins)["answer"]
    assert [column["metrics"]["overloaded"] for column in answer["columns"]] == [True, False]
    assert answer["verdicts"]["cost_per_million"]["leaders"] == [1]


def test_the_limits_on_a_question(gate, monkeypatch):
    many = changed(SMALL, {"workload": {"requests": 90_000_000}, "targets": {"p99_ttft_ms": 1}})
    offers = {"gpus": [{"gpu": "l4", "price_per_hour": 1}]}
    assert "up to 1,000,000 requests" in ask(gate, "plan", setup=many, plan=offers)["error"]["message"]
    assert "limit is 2,000" in ask(gate, "overview", setup=SMALL | {"repeats": 2001})["error"]["message"]
    assert "up to 4" in ask(gate, "pins", pins=[{"setup": SMALL}] * 5)["error"]["message"]
    monkeypatch.setattr(job, "MOST_REQUESTS", 1)
    traced = SMALL | {"workload": {"trace": upload(gate, "a.csv", TRACE)}}
    assert "and this is 2." in ask(gate, "overview", setup=traced)["error"]["message"]


def test_a_job_that_takes_too_long_is_ended_with_its_process(gate, monkeypatch):
    monkeypatch.setattr(lanes, "MOST_SECONDS", 0)
    endless = changed(SMALL, {"repeats": 2000, "workload": {"requests": 1_000_000}})
    others = set(psutil.Process().children())

    async def last_line():
        lane = lanes.Lane(gate.files.folder, least=0, most=1)
        call = Call("overview", {"setup": endless}, gate, gate.files.folder / "stop")
        lines = [each async for each in lane.lines(call)]
        assert set(psutil.Process().children()) <= others
        lane.close()
        return json.loads(lines[-1])

    assert "the page's limit" in asyncio.run(last_line())["error"]["message"]


def test_a_sweep_of_one_set_up_is_a_serving_scenario(gate):
    request = {"key": "workload.concurrency", "values": [8, 2], "rivals": "alone", "metric": "p99_ttft_ms"}
    answer = ask(gate, "sweep", setup=SMALL, **request)["answer"]
    rows = hwbed.run(parse_yaml(answer["yaml"], "it").data).summary.sort_values("workload.concurrency")
    drawn = [[point["at"], point["figure"]["value"]] for point in answer["lines"][0]["points"]]
    assert drawn == rows[["workload.concurrency", "p99_ttft_ms"]].to_numpy().tolist()


def test_the_limits_on_uploads(gate, monkeypatch):
    monkeypatch.setattr(files, "MOST_UPLOAD_BYTES", 10)
    monkeypatch.setattr(files, "MOST_KEPT_BYTES", 15)
    with pytest.raises(InputError, match="an upload may have"):
        upload(gate, "a", "123456", "123456")
    kept = upload(gate, "b", "1234567890")
    with pytest.raises(InputError, match="in all"):
        upload(gate, "c", "123456")
    assert [path for path in gate.files.folder.rglob("*") if path.is_file()] == [gate.files.path(kept)]


@pytest.mark.parametrize(
    "name", ["../../a.csv", "..", "", "C:\\a\\b.csv", "a\nb.csv", "é" * 300, "chat_template.jinja"]
)
def test_an_uploads_name_leads_nowhere(name, gate):
    path = gate.files.path(reference := upload(gate, name, TRACE))
    assert (path.parent.parent, path.read_text()) == (gate.files.uploads, TRACE)
    assert path.name != "chat_template.jinja"
    text = ask(gate, "export", setup=SMALL | {"workload": {"trace": reference}})["answer"]["yaml"]
    assert parse_yaml(text, "it").data["workload"]["trace"].count("/") == 1


def test_a_fault_in_an_upload_names_its_line_and_not_its_folder(gate):
    setup = SMALL | {"workload": {"trace": upload(gate, "my log.csv", TRACE, "many,4\n")}}
    error = ask(gate, "overview", setup=setup)["error"]
    assert error["key"] == "workload.trace.file"
    assert error["message"].startswith("my log.csv, line 4")
    config = upload(gate, "config.json", json.dumps(shipped_config("qwen3-0.6b")))
    chats = {"model": config, "workload": {"trace": upload(gate, "a.jsonl", '{"prompt": "a"}\n')}}
    error = ask(gate, "overview", setup=SMALL | chats)["error"]
    assert error["key"] == "workload.trace.tokenizer"
    assert "the upload has no tokenizer.json" in error["message"]
