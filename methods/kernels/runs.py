"""Runs a kernel over its cases, as far as is asked, and keeps what it gave."""

import re
from collections.abc import Iterator
from dataclasses import replace

from hwbed.core.errors import InputError
from hwbed.emu.cuda.device import Call, Device, KernelFault
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.ptx.interpreter import Interpreter
from hwbed.emu.ptx.traffic import Traffic
from hwbed.emu.reference.tensor_core import core_of
from hwbed.methods.kernels.cases import make_case
from hwbed.methods.kernels.judging import Trial, judge, readings
from hwbed.methods.kernels.plans import Plan, fitted, plans
from hwbed.methods.kernels.targets import Target
from hwbed.methods.kernels.task import Arrays, Case, Subject, Task

_IMPOSSIBLE = "impossible launch"
_REFUSED_BY_THE_DRIVER = re.compile("CUDA_ERROR_(INVALID_VALUE|LAUNCH_OUT_OF_RESOURCES)")
_FP8_PRODUCT = re.compile(r"\b(wgmma|mma)\.\S*\.e[45]m[23]\b")


def _is_too_large(error: Exception) -> bool:
    if isinstance(error, KernelFault):
        return error.kind == _IMPOSSIBLE
    return "the interpreter's limit" in str(error)


class Runs:
    """A fault ends the runs. The same runs can be judged under several settings."""

    def __init__(self, subject: Subject, target: Target, seed: int) -> None:
        self.subject, self.target, self.seed = subject, target, seed
        self.core = core_of(target.architecture)
        allows_unwritten = subject.allows_unwritten_shared
        self.interpreter = Interpreter(target.architecture, allows_unwritten_shared=allows_unwritten)
        self.done: list[tuple[Case, Arrays]] = []
        self.fault: tuple[Case, KernelFault] | None = None
        self.aligned: tuple[Case, Traffic] | None = None
        self.shrunk: dict[str, str] = {}
        """Why large cases were made smaller, by the size's name."""
        self._plans, self._limited = plans(subject.task), subject.task
        self._has_short_sums = False
        self._trials: dict[tuple[object, ...], Trial] = {}

    def __iter__(self) -> Iterator[int]:
        """Yield the index of each run, running the cases that have not run yet."""
        for index, plan in enumerate(self._plans):
            if index == len(self.done) and not self.fault:
                self._run(plan, index)
            if index == len(self.done):
                return
            yield index

    def ends_small_cases(self, index: int) -> bool:
        return self._plans[index].stage == "aligned"

    def fitting(self, task: Task, count: int | None = None) -> Task | None:
        """Return the first arithmetic that explains the first `count` runs, or all those made so far."""
        indices = range(count or len(self.done))
        fits = (
            each for each in self._readings(task) if not any(self._trial(each, i).mismatches for i in indices)
        )
        return next(fits, None)

    def passes(self, task: Task) -> bool:
        """Run on while the kernel passes under these settings, and say whether it does to the end."""
        return all(self.fitting(task, index + 1) for index in self) and not self.fault

    def judged(self, task: Task) -> tuple[Task, list[Trial]]:
        """Return the arithmetic that explains the runs so far, or comes nearest, with its judgements."""

        def trials(reading: Task) -> list[Trial]:
            return [self._trial(reading, index) for index in range(len(self.done))]

        best = self.fitting(task) or min(
            self._readings(task), key=lambda reading: sum(trial.mismatches for trial in trials(reading))
        )
        return best, trials(best)

    def _readings(self, task: Task) -> list[Task]:
        found = readings(task)
        if self._has_short_sums and task.match == "rounding":
            found += [replace(each, short_sums=True) for each in found]
        return found

    def _trial(self, task: Task, index: int) -> Trial:
        key = index, task.match, task.accumulate, task.narrowing, task.short_sums
        if key not in self._trials:
            self._trials[key] = judge(task, *self.done[index])
        return self._trials[key]

    def _run(self, plan: Plan, index: int) -> None:
        if plan.stage == "large":
            plan = plan._replace(sizes=fitted(self._limited, plan.sizes))
        case = make_case(self.subject.task, plan, self.core, self.seed, index)
        self.interpreter.traffic = Traffic()
        try:
            self.done.append((case, self._outputs(case)))
        except (KernelFault, InputError) as error:
            if plan.stage == "large" and _is_too_large(error) and self._shrink(case, error):
                self._run(plan, index)
            elif isinstance(error, KernelFault):
                self.fault = case, error
            else:
                raise
        if plan.stage == "aligned":
            self.aligned = case, self.interpreter.traffic

    def _shrink(self, case: Case, error: Exception) -> bool:
        """Halve the largest size, in this case and in later ones, unless it is the least that is allowed."""
        task = self._limited
        name = max(case.sizes, key=lambda name: case.sizes[name] * (case.sizes[name] >= 2 * task.step(name)))
        if case.sizes[name] < 2 * task.step(name):
            return False
        self._limited = replace(task, most={**task.most, name: case.sizes[name] // 2})
        self.shrunk[name] = f"{case.name} cannot be run: {getattr(error, 'message', error)}"
        return True

    def _outputs(self, case: Case) -> Arrays:
        if self.target.backend != "cuda":
            return self._watched(case, self.interpreter)
        gpu = Gpu(poisoned=True)
        gpu.architecture = self.target.architecture
        try:
            return self._watched(case, gpu)
        except RuntimeError as error:
            if not type(error).__module__.startswith("cupy"):
                raise
            if _REFUSED_BY_THE_DRIVER.search(str(error)):
                raise KernelFault(_IMPOSSIBLE, f"{error}.") from error
            remedy = "Later kernels may fail for the same reason. --backend ptx names the source line."
            raise KernelFault("error on the GPU", f"{error}. {remedy}") from error

    def _watched(self, case: Case, device: Device) -> Arrays:
        """Run a case, and note whether the kernel uses FP8 tensor cores that keep only 13 bits."""

        def launch(call: Call) -> None:
            if self.subject.task.is_product and (found := _FP8_PRODUCT.search(call.program.ptx)):
                self._has_short_sums |= found[1] == "wgmma" or device.architecture == "sm_89"
            if call.program.caveat:
                self.interpreter.caveats.setdefault(call.program.caveat, "when compiled")
            type(device).launch(device, call)

        vars(device)["launch"] = launch
        return self.subject.run(case, device)
