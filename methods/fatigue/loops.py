"""How much a reply loops, token by token. This is our own addition to the paper.

The index's signals have a different scale in every model, and sound arithmetic has as little entropy as a
loop. Repeated tokens mean the same in any model, so the default alert follows them.

A token scores 1 if the four tokens that it ends have occurred twice before, and ½ if once, so that saying a
passage a second time stays below the alert. The measure is the mean score of the latest 20 tokens. A run of
one token counts as a single token there, since indentation is such a run, and is measured by its length.
"""

from collections import Counter, deque
from collections.abc import Iterable

LOOP_ON, LOOP_OFF = 0.7, 0.5
_PHRASE_TOKENS = 4
_RECENT_TOKENS = 20
_FULL_RUN_TOKENS = 50
_REMEMBERED_PHRASES = 512  # Without a limit, the common phrases of a long reply would all count as repeats.


class LoopMeter:
    """Follows the tokens of one reply. The prompt is left out, so quoting it is no loop."""

    def __init__(self) -> None:
        self._phrase = deque[int](maxlen=_PHRASE_TOKENS)
        self._remembered = deque[tuple[int, ...]]()
        self._counts = Counter[tuple[int, ...]]()
        self._scores = deque[float](maxlen=_RECENT_TOKENS)
        self._run = 0

    def update(self, tokens: Iterable[int]) -> float:
        """Take the next tokens, and return the measure after them, from 0 to 1."""
        for token in tokens:
            if self._phrase and token == self._phrase[-1]:
                self._run += 1
            else:
                self._run = 1
                self._phrase.append(token)
                self._score(tuple(self._phrase))
        return max(sum(self._scores) / _RECENT_TOKENS, min(self._run / _FULL_RUN_TOKENS, 1.0))

    def _score(self, phrase: tuple[int, ...]) -> None:
        self._scores.append(min(self._counts[phrase], 2) / 2)
        self._counts[phrase] += 1
        self._remembered.append(phrase)
        if len(self._remembered) > _REMEMBERED_PHRASES:
            self._counts[self._remembered.popleft()] -= 1
