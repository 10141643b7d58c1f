"""Follows one call of `generate()` from inside its own loop.

A logits processor that goes before all others sees each step's raw logits, and changes nothing. A
wrapper around the stopping criteria then sees the chosen tokens, and which rows have ended.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteriaList

from hwbed.core.errors import InputError
from hwbed.methods.fatigue.index import PENALTIES, SIGNALS, Alarm, Preset, Reading, weighted
from hwbed.methods.fatigue.loops import LoopMeter
from hwbed.methods.fatigue.probe import Probe, require_finite, shadowed

_FOLLOWED = ("greedy_search", "sample")


def refusal(what: str, remedy: str = "Use greedy decoding or sampling.") -> InputError:
    return InputError(f"the monitor cannot follow {what}. {remedy}")


class Follower:
    def __init__(
        self,
        model: Any,
        preset: Preset,
        arguments: Mapping[str, Any],
        deliver: Callable[[Reading], None],
        stop: threading.Event,
    ) -> None:
        """`arguments` are those of `generate()`, by name. Setting `stop` ends every row."""
        for name in ("custom_generate", "token_healing"):
            if arguments.get(name):
                raise refusal(name, "Leave it out.")
        if arguments.get("cache_implementation") == "paged":
            raise refusal("continuous batching", "Leave out cache_implementation.")
        self._model, self._preset, self._arguments = model, preset, arguments
        self._deliver, self._stop = deliver, stop
        self._probe = Probe(model, preset)
        self._alarms = defaultdict[int, Alarm](lambda: Alarm(preset))
        self._meters = defaultdict[int, LoopMeter](LoopMeter)
        self._step = self._metered = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        model, settle = self._model, self._settle
        make_processors, make_criteria = model._get_logits_processor, model._get_stopping_criteria

        def processors(**given: Any) -> Any:
            self._prepare(given["generation_config"], given["model_kwargs"], given["input_ids_seq_length"])
            made = make_processors(**given)
            return type(made)([self._observe, *made])

        class Criteria(StoppingCriteriaList):  # type: ignore[misc]
            def __call__(self, tokens: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
                return settle(tokens, super().__call__(tokens, scores, **kwargs))

        with (
            self._probe.attached(),
            shadowed(model, "_get_logits_processor", processors),
            shadowed(model, "_get_stopping_criteria", lambda **given: Criteria(make_criteria(**given))),
        ):
            yield
        if not self._step:
            raise refusal(f"{type(model).__name__}'s own decoding loop", "It took no readings.")

    def _prepare(self, config: Any, inputs: Mapping[str, Any], prompt_tokens: int) -> None:
        if (mode := config.get_generation_mode(self._arguments.get("assistant_model"))) not in _FOLLOWED:
            raise refusal(mode.value.replace("_", " "))
        if self._model._valid_auto_compile_criteria(inputs, config):
            raise refusal("compiled decoding", "Pass disable_compile=True.")
        self._mask: torch.Tensor | None = inputs.get("attention_mask")  # transformers drops one of all ones.
        if self._mask is not None and not self._mask[:, -1].all():
            raise refusal("prompts that are empty or padded on the right", "Set padding_side='left'.")
        whole = (self._arguments.get("attention_mask"), inputs.get("inputs_embeds"))
        self._prompt_tokens = max([prompt_tokens, *(each.shape[1] for each in whole if each is not None)])

    def _observe(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if not self._step:
            unpadded = torch.ones(len(logits), self._prompt_tokens, device=logits.device)
            self._probe.start(unpadded if self._mask is None else self._mask)
            self._ended = torch.zeros(len(logits), dtype=torch.bool, device=tokens.device)
        self._signals = self._probe.read(logits, self._step) if self._probe.listening else None
        self._probe.listening = False  # A later processor may run the model itself, as guidance does.
        return logits

    def _settle(self, tokens: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        if self._signals is not None:
            rows = np.flatnonzero(np.logical_not(self._ended.tolist()))
            fresh = tokens[:, self._metered - self._step - 1 :].tolist()  # those since the last probe
            self._metered = self._step + 1
            for reading in self._readings(rows.tolist(), self._signals[rows], fresh):
                self._deliver(reading)
        self._ended |= done
        self._step += 1
        self._probe.forget()
        self._probe.listening = self._step % self._preset.probe_every == 0
        return torch.ones_like(done) if self._stop.is_set() else done

    def _readings(self, rows: list[int], signals: Any, fresh: list[list[int]]) -> Iterator[Reading]:
        require_finite(signals, self._step)
        attention = signals[:, SIGNALS.index(f"attention_{self._preset.attention}")]
        parts = self._preset.penalties(attention, signals[:, 2], signals[:, 3])
        columns = np.column_stack([signals, parts, weighted(self._preset, parts)])
        for row, values in zip(rows, columns.tolist(), strict=True):
            looping = self._meters[row].update(fresh[row])
            smoothed, alert = self._alarms[row].update(values[-1], looping)
            named: dict[str, Any] = dict(zip((*SIGNALS, *PENALTIES, "index"), values, strict=True))
            named |= {"looping": looping, "smoothed": smoothed, "alert": alert}
            yield Reading(row=row, step=self._step, token=fresh[row][-1], **named)
