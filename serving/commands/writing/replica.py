"""One replica, as each engine's writer sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hwbed.serving.commands.checkpoints import checkpoint_of
from hwbed.serving.commands.writing.shell import Code, required
from hwbed.sim import Deployment
from hwbed.sim.server.speculation import SpeculativeConfig
from hwbed.sim.server.splits import machines
from hwbed.sim.stacks.stack import Stack

Role = Literal["prefill", "decode", "alone"]
NODE_RANK, HEAD_ADDRESS = required("NODE_RANK"), required("HEAD_ADDRESS")
ROUTING = {"round-robin": "round_robin", "least-loaded": "power_of_two", "prefix-aware": "cache_aware"}
"""The nearest policy of vLLM's and SGLang's routers."""


@dataclass
class Replica:
    stack: Stack
    server: Deployment
    model: str
    settings: dict[str, Any]
    """Under vLLM's names. A writer takes out those that it has written."""
    notes: list[str]
    role: Role = "alone"
    port: Code | None = None
    """Given where several replicas may share a host."""
    mixes_phases: bool = False

    @property
    def hosts(self) -> int:
        return machines(self.server.gpu, self.server.gpus)

    def take(self, names: Mapping[str, str], since: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Return these settings under the engine's names. `since` has the first release with each flag."""
        known = (ours for ours in names if self.stack.reaches((since or {}).get(ours, "0.0")))
        return {names[ours]: self.settings.pop(ours) for ours in known if ours in self.settings}

    def drafter(self, config: SpeculativeConfig) -> str | None:
        """Return the checkpoint that drafts, if the method needs one."""
        if config.method in ("mtp", "ngram"):
            return None
        if config.model and (found := checkpoint_of(config.model)):
            return found.name
        what = config.model.name if config.model else f"an {config.method} head for this model"
        self.notes.append(f"Set DRAFTER to the folder or Hugging Face id of {what}.")
        return required("DRAFTER")

    def note_hosts(self) -> None:
        who = "A prefill replica" if self.role == "prefill" else "A replica"
        self.notes.append(
            f"{who} spans {self.hosts} hosts, and takes {self.server.gpus // self.hosts} GPUs of each. Run "
            f"this on all of them, with NODE_RANK from 0 to {self.hosts - 1}, and with HEAD_ADDRESS the IP "
            "address of host 0, which serves."
        )


def router_lines(start: str, router: str) -> list[str]:
    """vLLM's and SGLang's routers take the same flags."""
    return [
        "pools=()",
        'for url in ${PREFILL_URLS:?}; do pools+=(--prefill "$url"); done',
        'for url in ${DECODE_URLS:?}; do pools+=(--decode "$url"); done',
        f'{start} --policy {ROUTING[router]} --host 0.0.0.0 --port "${{PORT:-8000}}" "${{pools[@]}}"',
    ]
