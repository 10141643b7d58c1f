"""The page in headless Chromium, on one real server. Its figures must be those of `hwbed run`."""

import json
import os
import re
import time
from urllib.parse import urlsplit

import psutil
import pytest
from explorer_page import Tab, chromium, explorer, fetch
from tokenizers import Tokenizer, models, pre_tokenizers

import hwbed
from hwbed.core.io.documents import read_yaml
from hwbed.core.models.catalog import shipped_config

SMALL = """study: serving
gpu: h200-sxm
model: qwen3-8b
workload: {requests: 300, rate: 10, input_tokens: {lognormal: {mean: 600, sigma: 0.5}}, output_tokens: 60}
targets: {p99_ttft_ms: 500, p99_tpot_ms: 40}
"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the scenario, a Hub's cache with one model, and the server's temporary files."""
    made = tmp_path_factory.mktemp("explorer")
    (made / "small.yaml").write_text(SMALL)
    (snapshot := made / "hub/models--some--model/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(shipped_config("qwen3-0.6b")))
    (references := snapshot.parents[1] / "refs").mkdir()
    (references / "main").write_text(snapshot.name)
    return made


@pytest.fixture(scope="module")
def address(folder):
    own = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1", "TMPDIR": str(folder)}
    with explorer("small.yaml", cwd=folder, env=os.environ | own) as found:
        yield found
        assert list(folder.glob("hwbed-explore-*"))
    assert not list(folder.glob("hwbed-explore-*")), "the uploads must go with the server"


@pytest.fixture(scope="module")
def browser_tab(address):
    """A new tab takes five times as long to load as this one, which has compiled Plotly."""
    with chromium() as browser:
        context, asked = browser.new_context(reduced_motion="reduce", device_scale_factor=0.5), []
        context.set_default_timeout(300_000)  # The first answer may wait for the compiler.
        context.on("request", lambda request: asked.append(request.url))
        made = Tab(context.new_page()).open(address)
        context.set_default_timeout(90_000)
        yield made
    assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in asked)


@pytest.fixture
def tab(browser_tab):
    """The page as it opens. It is not loaded again, so it keeps the results of its last long jobs."""
    browser_tab.faults.clear()
    browser_tab.page.set_viewport_size({"width": 1100, "height": 700})
    browser_tab.page.evaluate("history.pushState(null, '', '/'); dispatchEvent(new Event('popstate'))")
    yield browser_tab.rest()
    assert not browser_tab.faults


def assert_as_the_command(tab, folder):
    """Run the exported scenario, and compare every figure of the overview to the last bit."""
    shown, headline = tab.figures(), tab("#overview h2").text_content()
    results = hwbed.run(tab.view("take-away").download("Download the scenario", folder))
    (row,) = results.summary.to_dict("records")
    shown.pop("cost_per_million", None)
    assert len(shown) == 5
    assert shown == {name: row[name] for name in shown}
    return results, row, headline


def test_the_overview_follows_the_form_and_equals_the_command(tab, tmp_path):
    before = tab.figures()
    tab.view("compare")  # The figures follow here too, and no time goes into plots.
    tab.choose("model", "qwen3-4b").choose("gpu", "h100-sxm").type("price", 2.5).type("replicas", 2)
    tab.field("stack").locator("select").select_option(index=1)
    tab.choose("engine.kv_cache_dtype", "FP8").type("gpu.memory_bandwidth_gb_s", "2,000")
    tab.field("workload.rate").locator("[type=range]").press("ArrowRight")
    assert tab.rest().figures()["mean_e2el_ms"] != before["mean_e2el_ms"]

    results, row, headline = assert_as_the_command(tab, tmp_path)
    written = read_yaml(tmp_path / "serving.yaml").data
    assert written["gpu"] == {"base": "h100-sxm", "memory_bandwidth_gb_s": 2000}
    assert (written["model"], written["stack"], written["workload"]["rate"]) == ("qwen3-4b", "sglang", 11)
    assert headline == results.headline
    assert tab.figures()["cost_per_million"] == pytest.approx(2 * 2.5e6 / 3600 / row["output_throughput"])
    low, high = re.findall(r"[\d.]+", tab.view("overview")("[data-figure=p99_tpot_ms] .range").inner_text())
    assert float(high) / float(low) == pytest.approx((1 + row["p99_tpot_band"]) ** 2, rel=0.02)
    assert f"room in the KV cache for {row['kv_cache_tokens']:,} tokens" in tab("#memory").inner_text()
    shares = tab("#steps tr:has(th[scope=row]) td:last-child").all_inner_texts()
    assert sum(float(each.rstrip("%")) for each in shares) == pytest.approx(100, abs=0.5)


def test_the_curve_of_load_is_of_real_runs_and_marks_the_overload(tab):
    read = "plot => [plot.data[1].x, plot.data[1].y, plot.layout.shapes[1].x0]"
    rates, waits_ms, limit = tab("#load-curve .plot").first.evaluate(read)
    assert rates[0] < limit < rates[-1]
    assert limit == tab.figures()["saturated_request_throughput"]
    assert tab.type("workload.rate", rates[2]).figures()["p99_ttft_ms"] == waits_ms[2]
    assert "Overloaded" in tab.type("workload.rate", 3 * rates[-1])("#overview .pills").inner_text()


def test_a_model_from_the_hub_or_a_config_is_the_shipped_one(tab, tmp_path):
    shipped = tab.view("compare").choose("model", "qwen3-0.6b").figures()
    tab.choose("model", "qwen3-8b").press("Use a Hub id")
    tab.page.keyboard.type("some/model\n")
    assert tab.rest().figures() == shipped
    assert "some/model" in tab("#overview h2").text_content()
    (tmp_path / "config.json").write_text(json.dumps(shipped_config("qwen3-0.6b")))
    assert (
        tab.choose("model", "qwen3-8b").upload("Upload a config", tmp_path / "config.json").figures()
        == shipped
    )
    assert_as_the_command(tab, tmp_path)


def test_a_pasted_command_is_simulated_and_comes_out_again(tab, tmp_path):
    tab("button.paste").click()
    tab("#pasted").fill("ls -l")
    assert "no command that starts a server" in tab.press("Use this server")("dialog .fault").inner_text()
    tab("#pasted").fill(
        "vllm serve Qwen/Qwen3-32B -tp 2 \\\n --max-num-seqs 48 --block-size 32 --enable-lora"
    )
    notes = tab.press("Use this server")("#notices").inner_text()
    assert "--enable-lora" in notes and "workload" not in notes and "GPU" not in notes
    assert "2 × h200-sxm, qwen3-32b" in tab("#overview h2").inner_text()
    assert "engine.block_size: 32" in tab(".others").inner_text()
    script = tab.view("take-away").download("Download the command", tmp_path)
    assert script.name == "vllm-serve.sh"
    for part in (
        "vllm serve Qwen/Qwen3-32B",
        "--tensor-parallel-size 2",
        "--max-num-seqs 48",
        "--block-size 32",
    ):
        assert part in script.read_text()
    assert "rate: 10" in tab("#scenario").inner_text()


def write_log(path, rows=200):
    lines = (f"{150 * at},{200 + 37 * at % 900},{20 + 13 * at % 80}\n" for at in range(rows))
    path.write_text("timestamp,asked,written\n" + "".join(lines))
    return path


def test_a_traces_questions_are_answered_in_the_page(tab, tmp_path):
    question = tab.upload("Upload a trace", write_log(tmp_path / "my log.csv"))(".question")
    tab.press("Use these columns")  # It guesses none.
    question.get_by_label("Prompt tokens").select_option("asked")
    question.get_by_label("Output tokens").select_option("written")
    tab.press("Use these columns")
    assert "unit is unknown" in question.inner_text()
    tab.press("ms")
    _, row, _ = assert_as_the_command(tab, tmp_path)
    assert (row["completed"], row["request_throughput"]) == (200, pytest.approx(1 / 0.15, rel=0.05))
    assert "needs my log.csv" in tab.view("take-away")("#take-away").inner_text()
    report = tab.download("Download the report", tmp_path).read_text()
    assert tab("#overview h2").text_content().partition(",")[0] in report
    assert "hwbed-explore" not in report + tab("#take-away").inner_text()


def test_a_trace_of_text_asks_for_a_tokenizer_and_the_answers_length(tab, tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    (trace := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'prompt': 'one two three'})}\n" * 40)
    field = tab.upload("Upload a trace", trace).field("workload.trace.tokenizer")
    assert "upload its tokenizer.json" in field.locator(".fault").inner_text()
    tab.upload("Upload one", tmp_path / "tokenizer.json").press("200")
    _, row, _ = assert_as_the_command(tab, tmp_path)
    assert (row["total_input_tokens"], row["total_output_tokens"]) == (120, pytest.approx(8000, rel=0.5))


def test_a_link_restores_the_page_and_asks_for_its_file(tab, folder, tmp_path):
    (config := tmp_path / "mine.json").write_text(json.dumps(shipped_config("qwen3-4b") | {"note": "mine"}))
    tab.upload("Upload a config", config).type("price", 7).press("Pin to compare").type("workload.rate", 4)
    figures, link = tab.figures(), tab.view("take-away")("[aria-label=Link]").input_value()
    next(folder.glob("*/uploads/*/mine.json")).unlink()  # as on another machine
    tab.page.goto("about:blank")
    tab.open(link)
    assert "needs the file mine.json" in tab("#take-away .banner").inner_text()
    assert tab.upload("Upload the file", config).figures() == figures
    assert (tab("#compare-tab .count").inner_text(), tab("#take-away").is_visible()) == ("1", True)
    tab.page.goto(link[:-40])
    assert "cut short" in tab("#notices .banner").inner_text()


def test_four_pins_are_compared_and_a_tie_is_called_a_tie(tab):
    own = [tab.press("Pin to compare").figures()]
    own.append(tab.type("engine.max_num_seqs", 200).press("Pin to compare").figures())
    assert (
        tab.view("compare")("#compare [data-figure=mean_e2el_ms] .verdict").inner_text().startswith("A tie")
    )
    for key, label in (("model", "qwen3-32b"), ("model", "qwen3-0.6b")):
        own.append(tab.choose(key, label).press("Pin to compare").figures())
    assert tab("#compare [data-figure=mean_tpot_ms] .verdict").inner_text() == "qwen3-0.6b wins"
    values = tab("#compare [data-figure=p99_ttft_ms] td").evaluate_all(
        "cells => cells.map(each => +each.dataset.value)"
    )
    assert values == [each["p99_ttft_ms"] for each in own]
    assert tab.type("workload.rate", 3).button("All pins are in use").is_disabled()
    assert tab.press("Remove qwen3-32b")(".pin").count() == 3
    assert tab.press("Open h200-sxm").figures() == own[0]


def test_a_sweep_of_bandwidth_shows_where_the_winner_changes(tab, tmp_path):
    """One pin has far more arithmetic, and the other reads its weights from four GPUs at once."""
    tab.view("compare").choose("workload.<load>", "From clients that wait").type("gpu.tflops.bf16", 2000)
    tab.press("Pin to compare").type("gpu.tflops.bf16", 20).type("engine.tensor_parallel_size", 4)
    tab.press("Pin to compare")
    tab.view("sweep").choose("axis.key", "GPU: Memory bandwidth", "#sweep")
    tab.choose("rivals", "The pinned set-ups (2)", "#sweep")
    tab.type("axis.values", "300, 1,000", "#sweep")
    assert "thousands marks" in tab.field("axis.values", "#sweep").locator(".fault").inner_text()
    tab.type("axis.values", "10, 1000, 30000", "#sweep")
    rows = hwbed.run(tab.download("Download the scenario", tmp_path)).summary
    drawn = tab("#sweep .plot").evaluate("plot => plot.data.map(line => [line.name, line.y])")
    assert dict(drawn) == {name: list(own["output_throughput"]) for name, own in rows.groupby("option")}
    (first, ys), (second, others) = drawn
    assert ys[0] < others[0] and ys[-1] > others[-1]
    verdict = tab("#sweep .stretches").inner_text()
    assert 0 <= verdict.index(f"{second} wins") < verdict.index(f"{first} wins")


def test_the_crossover_map_is_one_click(tab, tmp_path):
    plot = tab.type("workload.requests", 48).view("crossover")("#crossover .plot")
    gains = plot.evaluate("plot => plot.data[0].z")
    results = hwbed.run(tab.download("Download the scenario", tmp_path))
    rows = results.summary.query("panel == 'map'")
    rates = rows.pivot_table("output_throughput", ["scheduler", "decode_share"], "concurrency")
    assert gains == pytest.approx((rates.loc["eb"] / rates.loc["mb"] - 1).to_numpy(), abs=1e-12)
    assert tab("#crossover .answer").inner_text() == results.headline
    assert "are stale" in tab.type("workload.requests", 50)("#crossover .banner:visible").inner_text()


def narrow_the_plan(tab):
    for name in ("l40s", "a100-sxm", "rtx-pro-6000-server"):
        tab.press(f"Remove {name}")
    for key, text in {"max_gpus": 2, "tensor_parallel_size": 1, "pipeline_parallel_size": 1}.items():
        tab.type(f"search.{key}", text, "#plan")
    for key, text in {"scheduler": "default", "max_num_batched_tokens": 4096, "max_num_seqs": 64}.items():
        tab.type(f"search.{key}", text, "#plan")


def test_a_plan_gives_the_commands_card_and_its_deployments_load(tab, tmp_path):
    narrow_the_plan(tab.view("plan"))
    tab.type("gpus.0", "", "#plan").press("Run the plan")
    assert "number is needed" in tab.field("gpus.0", "#plan").locator(".fault").inner_text()
    tab.type("gpus.0", 2.2, "#plan").type("targets.p99_ttft_ms", 900, "#plan").press("Run the plan")
    results = hwbed.run(tab.download("Download the scenario", tmp_path))
    assert tab("#plan .answer").inner_text() == results.headline
    assert "h100-sxm for 2.20 USD" in results.headline
    assert (
        dict(zip(tab("#plan dt").all_inner_texts(), tab("#plan dd").all_inner_texts(), strict=True))
        == results.card
    )
    assert "--max-num-seqs 64" in tab.download("Download vllm-serve.sh", tmp_path).read_text()

    loaded = tab.press("Load this deployment").figures()
    assert loaded["p99_ttft_ms"] == results.summary["p99_ttft_ms"].item()
    point = tab.view("plan")("#plan .scatterlayer .trace").last.locator(".point").nth(1)
    gpu, words = tab("#plan .plot").evaluate("({data}) => [data.at(-1).name, data.at(-1).hovertext[1]]")
    point.scroll_into_view_if_needed()
    point.hover(force=True)
    tab("#plan .hovertext").wait_for()
    point.click(force=True)
    assert f"On one {gpu}," in tab.rest()("#overview h2:visible").inner_text()
    clients = tab.field("workload.concurrency").locator("[type=text]").input_value()
    assert f"<br>{clients} clients" in words
    assert tab.view("plan")("#plan .stale").count() == 0  # Another point can be tried.
    assert "(fp8" in tab.press("Plan with FP8 weights")("#plan .winner").inner_text()


def workers_cpu_s():
    workers = (each for each in psutil.Process().children(True) if "python" in each.name())
    return sum(sum(each.cpu_times()[:2]) for each in workers)


def test_a_plan_shows_progress_spares_other_tabs_and_is_cancelled(tab, address):
    with tab.page.expect_popup() as opened:
        tab.page.evaluate("address => void open(address)", address)
    other = Tab(opened.value)
    other(".tile").first.wait_for()
    tab.type("workload.requests", 5000).type("workload.rate", 400).view("plan").button("Run the plan").click()
    tab("#plan progress[value]").wait_for()
    ours, theirs = tab.figures(), other.figures()
    assert other.choose("gpu", "l40s").figures() != theirs
    other.page.close()
    assert (tab.figures(), tab("#plan progress").first.is_visible()) == (ours, True)
    assert "Cancelled" in tab.press("Cancel")("#plan .banner:visible").inner_text()

    def is_idle():
        before = workers_cpu_s()
        time.sleep(0.5)
        return workers_cpu_s() - before < 0.03

    assert any(is_idle() for _ in range(40))
    assert tab("#plan-results:not(.stale):visible").count() == 0


def test_a_bad_value_is_named_beside_its_field_and_the_last_result_stays(tab):
    good = tab.figures()
    for key, bad, words, mended in [
        ("workload.rate", "-3", "greater than 0", 10),
        ("workload.rate", "1,5", "expected a number", 10),
        ("engine.tensor_parallel_size", 3, "3", ""),
        ("workload.requests", "1e7", "up to 1,000,000 requests", 300),
    ]:
        field = tab.type(key, bad).field(key)
        assert words in field.locator(".fault").inner_text().lower()
        assert field.locator("[aria-invalid=true]").count() == 1
        assert "stale" in tab("#overview .banner").inner_text()
        assert (tab("#overview-results.stale").is_visible(), tab.figures()) == (True, good)
        assert tab.type(key, mended)("#overview .stale, #overview .banner, .fault:not(:empty)").count() == 0
    assert "does not fit" in tab.choose("model", "deepseek-v3").field("model").locator(".fault").inner_text()


def test_a_slow_answer_never_replaces_a_newer_one(tab):
    newer = tab.type("workload.rate", 5).figures()
    held = []
    tab.page.route("**/api/overview", lambda route: held.append((route, route.fetch())), times=1)
    box = tab.field("workload.rate").locator("[type=text]")
    box.fill("20")
    while not held:
        tab.page.wait_for_timeout(20)
    assert tab.type("workload.rate", 5).figures() == newer
    held[0][0].fulfill(response=held[0][1])
    tab.page.wait_for_timeout(300)
    assert tab.figures() == newer


def test_names_stay_text(tab, tmp_path):
    """The page's policy would block a script anyway, so this looks for the element."""
    (profile := tmp_path / f"{MARKUP}.yaml").write_text(json.dumps({"base": "h100-sxm", "name": MARKUP}))
    tab.press("Pin to compare").upload("Upload a profile", profile).press("Pin to compare")
    assert MARKUP in tab("#overview h2").inner_text()
    name = tab.view("compare").page.get_by_label("Name of pin 1")
    name.fill("<b>a</b> %{x}")
    name.press("Enter")
    assert "<b>a</b>" in tab.rest()(".comparison thead").inner_text()
    tab.view("sweep").choose("rivals", "The pinned set-ups (2)", "#sweep")
    assert [each[:8] for each in tab("#sweep .legendtext").all_text_contents()] == ["<b>a</b>", "<img src"]
    assert tab.view("take-away")("img[src=x]").count() == 0


def test_it_works_by_keyboard(tab, address):
    keys, before = tab.page.keyboard, tab.open(address).figures()

    def reach(selector, key="Tab"):
        for _ in range(60):
            keys.press(key)
            if tab(f":is({selector}):focus-visible").count():
                return
        raise AssertionError(f"{selector} is out of reach")

    reach("[aria-label='Arrival rate slider']")
    keys.press("ArrowLeft")
    assert tab.rest().figures()["output_throughput"] < before["output_throughput"]
    reach("#overview button.primary")
    keys.press("Enter")
    reach("[role=tab]", "Shift+Tab")
    keys.press("ArrowRight")
    keys.press("Enter")
    assert tab.rest()("#compare .pin:visible").count() == 1
    keys.press("End")
    keys.press("Space")
    reach("#skip")
    keys.press("Enter")
    reach("#scenario")
    assert "rate: 9" in tab.rest()("#scenario").inner_text()
    unnamed = "all => all.filter(it => !it.labels.length && !it.ariaLabel).map(it => it.outerHTML)"
    assert tab("input, select, textarea").evaluate_all(unnamed) == []


def test_every_view_fits_half_a_laptops_screen(tab):
    tab.view("compare").type("workload.requests", 48).press("Pin to compare")
    for gpu in ("l40s", "rtx-pro-6000-server", "b200-sxm"):
        tab.choose("gpu", gpu).press("Pin to compare")
    tab.page.set_viewport_size({"width": 640, "height": 760})
    too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth + 1).map(it => it.id || it.className)"
    for view in ("overview", "compare", "sweep", "crossover", "plan", "take-away"):
        assert tab.view(view)(".banner:visible").count() == 0
        parts = tab("html, #tabs, aside, main, .card:visible, .tile:visible, .plot:visible")
        assert parts.evaluate_all(too_wide) == [], view
        assert tab.field("workload.rate").is_visible()


def test_the_server_answers_only_its_own_page(address):
    port = urlsplit(address).port
    listeners = (each for child in psutil.Process().children() for each in child.net_connections())
    assert {each.laddr.ip for each in listeners if each.laddr.port == port} == {"127.0.0.1"}
    assert fetch(address, Host=f"localhost:{port}")[0] == 200
    assert fetch(f"{address}api/upload?name=a", b"a", Origin=address.rstrip("/"))[0] == 200
    for headers in (
        {"Host": f"elsewhere.example:{port}"},
        {"Host": f"127.0.0.1.elsewhere.example:{port}"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ):
        for path, body in (("", None), ("api/opening", None), ("api/overview", b"{}"), ("api/upload", b"a")):
            assert fetch(address + path, body, **headers)[0] == 403
    assert fetch(f"{address}../server.py")[0] == fetch(f"{address}api/other", b"{}")[0] == 404
    assert [fetch(f"{address}api/overview", body)[0] for body in (b"[]", b"{", b'{"a": NaN}')] == [400] * 3
    assert fetch(f"{address}api/overview", b"", **{"Content-Length": "1000001"})[0] == 413


def test_a_port_that_is_taken_is_named(address, cli):
    done = cli("explore", "--no-browser", "--port", urlsplit(address).port)
    assert (done.status, "Give another --port" in done.err) == (2, True)
