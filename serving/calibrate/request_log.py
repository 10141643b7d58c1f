"""A log of a real run with a row per request, as LLMServingSim's benchmark writes it."""

import numpy as np

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.core.io.tables.reader import Layout, Table
from hwbed.serving.calibrate.runs import RealRun, check_run, recorded_server
from hwbed.sim.calibration.settings import MeasuredServer, Measurement, metadata_near
from hwbed.sim.traffic.requests import Traffic

_TIMES = ("queued_ts", "first_token_ts", "last_token_ts")
LAYOUT = Layout("request log", ("input_toks", "output_toks", *_TIMES))


def read_log(
    table: Table, entry: Measurement, defaults: MeasuredServer, gpu: Gpu, notes: list[str]
) -> RealRun:
    inputs, outputs = table.counts("input_toks"), table.counts("output_toks")
    sent, first, last = map(table.seconds, _TIMES)
    for column, wrong, problem in (
        ("first_token_ts", first <= sent, "must be later than queued_ts."),
        ("last_token_ts", last < first, "cannot be earlier than first_token_ts."),
    ):
        if wrong.any():
            raise table.error(column, int(wrong.argmax()), problem)
    latencies_s = {
        "ttft": first - sent,
        "tpot": (last - first)[outputs > 1] / (outputs[outputs > 1] - 1),
        "e2el": last - sent,
    }
    measured = {"request_throughput": len(sent) / (last.max() - sent.min())}
    for name, values in latencies_s.items():
        if values.any():
            measured[f"mean_{name}_ms"] = 1e3 * values.mean()
            measured[f"p99_{name}_ms"] = 1e3 * np.quantile(values, 0.99)
    order = np.argsort(sent, kind="stable")
    metadata, where = metadata_near(table.path), str(table.path)
    engine, model_id = metadata.get("engine_kwargs"), metadata.get("model")
    with Document({}, {(): where}).blamed():
        keys = engine if isinstance(engine, dict) else {}
        server = recorded_server(entry, defaults, gpu, model_id and str(model_id), keys, notes)
        traffic = Traffic(inputs[order], outputs[order], arrival_s=sent[order] - sent.min())
        run = RealRun(f"{table.path.resolve().parent.name}/{table.path.name}", server, traffic, measured)
        check_run(run, notes)
    return run
