"""What one rank of an engine may hold and do, and the rules that both engines apply to it."""

from typing import NamedTuple

from hwbed.sim.cost.pages import Memory, most_pages

MOST_DRAFTS = 64
_MASK = 2**32 - 1


class Reserve(NamedTuple):
    """The memory that admission sets aside for output that is still to come. vLLM sets none aside."""

    tokens: int = 0
    """The most for one request."""
    start: float = 0.0
    """The share of that which running requests are granted at first."""
    floor: float = 0.0
    decay: float = 0.0
    """What the share falls by at each step that decodes."""


class Speculation(NamedTuple):
    drafts: int = 0
    """The tokens proposed for each request in a step."""
    lookahead: int = 0
    """The drafter's own KV runs this far ahead."""
    budget_tokens: int = 0
    """What the drafter takes of the token budget, for each request."""
    rates: tuple[float, ...] = ()
    """The share of drafts that are accepted through each position."""


class Limits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    memory: Memory
    reserve_full_prompt: bool = False
    chunked_prefill: bool = True
    """Otherwise a prompt waits until it fits whole in a step, unless the decodes alone leave it no room."""
    prefill_first: bool = False
    """The stack's own scheduler runs a prefill alone whenever it can."""
    reserve: Reserve = Reserve()
    speculation: Speculation = Speculation()
    ranks: int = 1
    stages: int = 1
    layers: int = 1
    stage_tokens: int = 0
    """A pipeline spreads its waiting prompts over the stages, in steps of at least this many tokens."""
    async_scheduling: bool = False
    stream_interval: int = 1
    only_decodes: bool = False
    """Another pool has computed its prompts."""


def luck(request: int, position: int) -> int:
    """Draw 32 bits from a hash, so that no scheduler or engine changes a request's luck."""
    state = (request * 1_103_515_245 + position * 48_271 + 12_345) & _MASK
    for multiplier in (0x7FEB352D, 0x46CA68B):
        state = ((state ^ (state >> 16)) * multiplier) & _MASK
    return state


def accepted_drafts(speculation: Speculation, draw: int) -> int:
    accepted = 0
    while accepted < speculation.drafts and speculation.rates[accepted] * (_MASK + 1) > draw:
        accepted += 1
    return accepted


def prefill_budget(limits: Limits, decode_tokens: int, backlog_tokens: int) -> int:
    budget = limits.max_num_batched_tokens - decode_tokens
    if limits.stage_tokens:
        return min(budget, max(limits.stage_tokens, (backlog_tokens + limits.stages - 1) // limits.stages))
    return budget


def most_decodes(limits: Limits, decoding: int, exclusive: bool) -> int:
    """A pause for prefills would merge a pipeline's batches into one. They stay apart, as in SGLang."""
    return (decoding + limits.stages - 1) // limits.stages if exclusive else decoding


def output_pages(limits: Limits, length: int, final: int) -> int:
    """Return what admission counts for the rest of a request's output, and for its last step's drafts."""
    ahead = limits.speculation.drafts + limits.speculation.lookahead
    end = min(final, length + limits.reserve.tokens) + ahead
    return most_pages(limits.memory, end) - most_pages(limits.memory, length)


def share_after_preemption(reserve: Reserve, generated: int, requests: int, asked: int) -> float:
    """SGLang's rule. `generated` and `asked` are the output tokens of the requests that still run."""
    return min(max((generated + 20 * requests) / max(asked, 1), reserve.floor), 1.0)
