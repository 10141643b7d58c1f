"""From a fit to a GPU profile: its constants and their sources."""

from collections.abc import Mapping, Sequence

from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import FRONT_CONSTANTS, HOST_CONSTANTS, SLOWDOWNS, Bands, Calibration
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.calibration.evidence import rounded, with_evidence
from hwbed.sim.calibration.fit import Fit
from hwbed.sim.calibration.knobs import GPU_KNOBS, STACK_KNOBS
from hwbed.sim.calibration.samples import WHOLE, Samples
from hwbed.sim.cost.constants import own_constants, same_release
from hwbed.sim.stacks.stack import load_stack

_MOST_NAMED = 16


def stack_of(data: Sequence[Samples], gpu: Gpu, otherwise: str) -> str:
    """Return the stack whose slowdowns and host times the fit starts from, and may change."""
    stacks = sorted({part.stack for part in data if part.kind in WHOLE and part.stack})
    if not all(same_release(name, load_stack(stacks[0])) for name in stacks):
        raise InputError(
            f"a fit is for one stack, and these steps and runs are of {' and '.join(stacks)}. Set `stack` if "
            "one release served them all. Otherwise calibrate each in turn, from the last one's profile.",
            key=("measurements",),
        )
    return stacks[0] if stacks else gpu.calibration.stack or otherwise


def uncalibrated(gpu: Gpu) -> Gpu:
    """Return the GPU as its datasheet alone describes it."""
    changes = {
        "calibration": Calibration(attention_kernel=gpu.calibration.attention_kernel),
        "measured_on": None,
        "coverage": (),
        "held_out_errors": Bands(),
        "held_out_errors_by_engine": {},
        "fitted_to": (),
        "sources": {key: text for key, text in gpu.sources.items() if key != "calibration"},
    }
    return gpu.model_copy(update=changes)


def pinned(gpu: Gpu, stack: str, values: Mapping[str, float]) -> Gpu:
    """Return the GPU with these slowdowns and host times for a stack. Other stacks keep theirs."""
    before, rules = gpu.calibration, load_stack(stack)
    own = own_constants(gpu, rules) | dict(values)
    fields = before.model_dump(exclude_none=True)
    slowdowns, host_times = (
        {name: each for name, each in fields.pop(key, {}).items() if not same_release(name, rules)}
        for key in ("slowdowns", "host_times")
    )
    if given := {name: own[name] for name in SLOWDOWNS if name in own}:
        slowdowns[stack] = given
    times = {name: own[name] for name in HOST_CONSTANTS if name in own}
    top = fields.keys() if before.stack is None or same_release(before.stack, rules) else ()
    if values.keys() & set(HOST_CONSTANTS):  # They take the place of the calibration's own keys.
        displaced = {name: fields.pop(name) for name in HOST_CONSTANTS if name in fields}
        for owner in [before.stack] if before.stack else [each.stack for each in gpu.coverage]:
            if displaced and not same_release(owner, rules):
                host_times[owner] = host_times.get(owner, {}) | displaced
        fields |= times | {"stack": stack}
    elif apart := {name: value for name, value in times.items() if name not in top}:
        host_times[stack] = apart
    fields |= {"slowdowns": slowdowns or None, "host_times": host_times or None}
    return gpu.model_copy(update={"calibration": Calibration.model_validate(fields)})


def with_timed_kernels(gpu: Gpu, data: Sequence[Samples]) -> Gpu:
    """The GPU's constants are fitted to kernels timed inside a stack, so there those have no slowdown."""
    for stack in dict.fromkeys(part.stack for part in data if part.stack and part.kernels):
        own = own_constants(gpu, load_stack(stack))
        names = {name for part in data if part.stack == stack for name in part.kernels}
        gpu = pinned(gpu, stack, dict.fromkeys(names - own.keys(), 1.0))
    return gpu


def calibrated(
    start: Gpu,
    name: str,
    stack: str,
    data: Sequence[Samples],
    found: Fit,
    notes: list[str],
    *,
    neutral: bool = False,
) -> Gpu:
    """Return the fitted profile. It holds all that the steps and runs depend on, determined or not."""
    of_the_gpu = {key: rounded(found.constants.value(key)) for key in found.determined if key in GPU_KNOBS}
    gpu = with_timed_kernels(start, data).changed(**of_the_gpu)
    if held := [key for key in found.determined + found.entangled if key in STACK_KNOBS]:
        held += FRONT_CONSTANTS if neutral else ()
        gpu = pinned(gpu, stack, {key: rounded(found.constants.value(key)) for key in held})
    rules = load_stack(stack)
    only_its_own = not of_the_gpu and rules.engine != "vllm"
    if only_its_own:
        notes.append(
            f"These were measured on {rules.title}, so results under other stacks stay as they were."
        )
    files = list(dict.fromkeys(part.file.path.name for part in data if part.file))
    named = ", ".join(files[:_MOST_NAMED])
    if len(files) > _MOST_NAMED:
        named += f" and {len(files) - _MOST_NAMED} more"
    earlier = f", starting from {gpu.measured_on}'s constants" if gpu.measured_on else ""
    changes = {
        "format_version": 2,
        "base": None,
        "name": name,
        "measured_on": gpu.measured_on if only_its_own else name,
        "sources": gpu.sources | {"calibration": f"fitted by `hwbed calibrate` to {named}{earlier}"},
    }
    return with_evidence(gpu.model_copy(update=changes), start, data, found.held_out_s, notes)
