"""Turns the results of benchmark tools into runs that the simulator can replay."""

import re
from collections.abc import Iterable

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.documents import Document
from hwbed.serving.calibrate.results.record import BenchResult
from hwbed.serving.calibrate.runs import RealRun, check_run, recorded_server
from hwbed.sim.calibration.settings import MeasuredServer, Measurement
from hwbed.sim.calibration.source import Unusable

_MODELLED = re.compile(r"(vllm|sglang|trtllm)(-|$)")


def real_runs(
    results: Iterable[BenchResult], entry: Measurement, defaults: MeasuredServer, gpu: Gpu, notes: list[str]
) -> list[RealRun]:
    user_gave_stack = bool(entry.stack or defaults.stack)
    runs = []
    for result in results:
        stack = None if result.stack_is_presumed and user_gave_stack else result.stack
        if stack and not _MODELLED.match(stack):
            problem = f"it was measured on {stack}, and hwbed models only vLLM, SGLang and TensorRT-LLM."
            raise Unusable(problem, where=result.where)
        if not (stack or user_gave_stack):
            notes.append(
                f"A result of {result.tool} does not say which engine served it, so vLLM is assumed. "
                "Set stack if yours differs."
            )
        notes += result.notes
        with Document({}, {(): result.where}).blamed():
            server = recorded_server(entry, defaults, gpu, result.model_id, result.engine, notes, stack=stack)
            run = RealRun(
                result.label, server, result.traffic, result.measured, not_for_fits=result.not_for_fits
            )
            check_run(run, notes)
        runs.append(run)
    return runs
