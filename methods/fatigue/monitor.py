"""The monitor that attaches to a model's `generate()`."""

import functools
import inspect
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import fields
from typing import Any, Self

import pandas as pd
import torch

from hwbed.core.errors import InputError
from hwbed.methods.fatigue.following import Follower, refusal
from hwbed.methods.fatigue.index import DEFAULT, Preset, Reading, require_preset
from hwbed.methods.fatigue.probe import generating_model, shadowed

_MARK = "_hwbed_fatigue_monitor"


class Monitor:
    """Reads the Fatigue Index during each `model.generate()` inside its `with` block.

    It follows greedy decoding and sampling, one call at a time, and raises `InputError` for what it
    cannot follow. It never changes a token. However the block ends, the model is as it was.

    By default the alert is on while a reply loops. With `PUBLISHED`, or a calibrated preset, it follows the
    index. `on_reading` gets each reading in the generating thread, before a streamer gets that step's token.
    """

    def __init__(
        self, model: Any, *, preset: Preset = DEFAULT, on_reading: Callable[[Reading], object] | None = None
    ) -> None:
        require_preset(preset)
        if on_reading is not None and not callable(on_reading):
            raise InputError(f"on_reading must be a function that takes a reading; got {on_reading!r}.")
        self._outer, self._model = model, generating_model(model)
        self._preset, self._on_reading = preset, on_reading
        self._attachments, self._busy = ExitStack(), threading.Lock()
        self._stream = threading.local()
        self.readings: list[Reading] = []
        """Those of the latest call, so far. They are kept if it fails."""
        self.output: Any = None
        """What the latest call returned."""

    def __enter__(self) -> Self:
        if _MARK in vars(self._model):
            raise InputError("this model has a monitor already. For a second preset, use Preset.score().")
        generate = self._model.generate

        @functools.wraps(generate)
        def monitored(*args: Any, **kwargs: Any) -> Any:
            return self._follow(generate, args, kwargs)

        self._attachments.enter_context(shadowed(self._model, _MARK, self))
        self._attachments.enter_context(shadowed(self._model, "generate", monitored))
        return self

    def __exit__(self, *error: object) -> None:
        self._attachments.close()

    def table(self) -> pd.DataFrame:
        """Return `readings`, with a column for each field."""
        kinds = {field.name: field.type for field in fields(Reading)}
        return pd.DataFrame(list(map(vars, self.readings)), columns=list(kinds)).astype(kinds)

    def stream(self, *args: Any, **kwargs: Any) -> Generator[Reading, None, None]:
        """Call `model.generate()` with these arguments in a thread, and yield readings as they come.

        It needs no `with` block. Closing it, as leaving a `for` loop over the call does, ends the
        generation at its next token. `output` then holds the tokens so far.
        """
        waiting, stop = queue.SimpleQueue[Reading | None](), threading.Event()
        # Inference mode and autocast are set for each thread, and can change the tokens.
        device, inference = self._model.device.type, torch.is_inference_mode_enabled()
        cast, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

        def work() -> None:
            self._stream.put, self._stream.stop = waiting.put, stop
            try:
                with (
                    nullcontext() if vars(self._model).get(_MARK) is self else self,
                    torch.inference_mode(inference),
                    torch.autocast(device, dtype) if cast else nullcontext(),
                ):
                    self._outer.generate(*args, **kwargs)
            finally:
                waiting.put(None)

        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            try:
                yield from iter(waiting.get, None)
            finally:
                stop.set()
            working.result()

    def _follow(self, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(inspect.signature(generate).parameters, args, strict=False)) | kwargs
        listeners = self._on_reading, getattr(self._stream, "put", None)
        stop = getattr(self._stream, "stop", threading.Event())

        def deliver(reading: Reading) -> None:
            self.readings.append(reading)
            for listener in listeners:
                if listener is not None:
                    listener(reading)

        if not self._busy.acquire(blocking=False):
            raise refusal("two calls of generate() at once", "Put the prompts in one batch.")
        try:
            self.readings, self.output = [], None
            with Follower(self._model, self._preset, arguments, deliver, stop).attached():
                self.output = output = generate(*args, **kwargs)
            return output
        finally:
            self._busy.release()
