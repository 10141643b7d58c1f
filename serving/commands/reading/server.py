"""What one command says of its server, in hwbed's terms."""

from dataclasses import dataclass, field
from typing import Any

from hwbed.core.errors import InputError
from hwbed.serving.commands.reading.options import Options


@dataclass
class Server:
    engine: dict[str, Any]
    """None stands for a key that is not given."""
    replicas: int = 1
    mixes_phases: bool = False
    role: str = ""
    """prefill or decode, where they are apart."""
    is_follower: bool = False
    """It is the command of a replica's second or later host."""
    notes: list[str] = field(default_factory=list)


def opposite(switch: bool | None) -> bool | None:
    return None if switch is None else not switch


def divided(total: int | None, ranks: int) -> int | None:
    """Return one rank's part. A value that is out of range stays so, for the settings to refuse."""
    return max(total // ranks, 1) if total and total > 0 else total


def tensor_size(gpus: int | None, ranks: int) -> int | None:
    """SGLang and TensorRT-LLM count the GPUs of all ranks."""
    if (gpus or 1) % ranks:
        raise InputError(f"a tensor size of {gpus or 1} does not divide among {ranks} data-parallel ranks.")
    return divided(gpus, ranks)


def whole_experts(size: int | None, gpus: int | None, notes: list[str]) -> bool:
    if size and 1 < size < (gpus or 1):
        notes.append(f"An expert-parallel size of {size} on {gpus} GPUs is simulated as one of {gpus}.")
    return bool(size and size > 1)


def is_later_host(options: Options, *names: str) -> bool:
    rank = str(options.raw(*names)[1])
    return rank.isdecimal() and rank.strip("0") != ""


def role_of(options: Options) -> str:
    """Dynamo's workers take SGLang's flag, on every engine."""
    mode = options.text("disaggregation_mode", "server_role")
    if options.switch("is_prefill_worker"):
        return "prefill"
    if options.switch("is_decode_worker"):
        return "decode"
    roles = {"prefill": "prefill", "context": "prefill", "decode": "decode", "generation": "decode"}
    return roles.get(str(mode).lower(), "")
