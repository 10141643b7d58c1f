"""What the user takes away: the scenario, the launch command, and a study's own report."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from hwbed.core.errors import require_choice
from hwbed.core.study import Context
from hwbed.explorer.job import Answer, Job
from hwbed.explorer.jobs import crossover, overview, plan, sweep
from hwbed.explorer.setups import Setup
from hwbed.serving.commands import launch_script, script_name
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.simulation import servable
from hwbed.sweep.run import run

_SCENARIOS: dict[str, Callable[[Job], Setup]] = {
    "overview": overview.scenario,
    "sweep": sweep.scenario,
    "crossover": crossover.scenario,
    "plan": plan.scenario,
}


def texts(job: Job) -> Answer:
    made = overview.scenario(job)
    checked = job.sweep(made, pins_hub=False)
    settings = checked.points[0].settings
    assert isinstance(settings, Serving)
    traffic = settings.workload.traffic(Context(checked.scenario.common.seed))
    traffic = traffic[servable(settings.deployment(), traffic)[0]]
    script = launch_script(settings, int((traffic.input_tokens + traffic.output_tokens).max(initial=0)))
    return {
        "yaml": job.gate.exported(made),
        "script": script,
        "script_name": script_name(settings),
    }


def report(job: Job) -> Answer:
    require_choice("report", name := str(job.request.get("of")), _SCENARIOS)
    made = _SCENARIOS[name](job)
    job.sweep(made)
    with tempfile.TemporaryDirectory(dir=job.gate.files.folder) as folder:
        run(job.gate.runnable(made), out=folder, progress=lambda done, total: job.progress(done / total))
        page = Path(folder, "report.html").read_text(encoding="utf-8")
    for path in map(Path, job.gate.opened):
        if path.is_relative_to(job.gate.files.uploads):
            page = page.replace(str(path), path.name)  # The stored name has no character that HTML reads.
    return {"html": page}
