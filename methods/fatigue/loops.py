"""How much a reply loops, token by token. This is our own addition to the paper.

The index's signals have a different scale in every model, and sound arithmetic has as little entropy as a
loop. Repeated tokens mean the same in any model, so the default alert follows them.

A token scores ½ if the four tokens that it ends have occurred before, so that saying a passage a second time
stays below the alert. It scores 1 if they have occurred twice, and little that is new has come since the
last time: source code repeats its idioms too, but with new lines between them. The measure is the mean score
of the latest 20 tokens. A run of one token counts as a single token there, since indentation is such a run,
and is measured by its length.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice

LOOP_ON, LOOP_OFF = 0.7, 0.5
_PHRASE_TOKENS = 4
_RECENT_TOKENS = 20
_FULL_RUN_TOKENS = 50
_MOST_NEW_SHARE = 0.25
_REMEMBERED_PHRASES = 512  # Without a limit, the common phrases of a long reply would all count as repeats.


class LoopMeter:
    """Follows the tokens of one reply. The prompt is left out, so quoting it is no loop."""

    def __init__(self) -> None:
        self._phrase = deque[int](maxlen=_PHRASE_TOKENS)
        # Both have the latest first.
        self._remembered = deque[tuple[int, ...]](maxlen=_REMEMBERED_PHRASES)
        self._scores = deque[float](maxlen=_REMEMBERED_PHRASES)
        self._run = 0

    def update(self, tokens: Iterable[int]) -> float:
        """Take the next tokens, and return the measure after them, from 0 to 1."""
        for token in tokens:
            if self._phrase and token == self._phrase[-1]:
                self._run += 1
            else:
                self._run = 1
                self._phrase.append(token)
                phrase = tuple(self._phrase)
                self._scores.appendleft(self._score(phrase))
                self._remembered.appendleft(phrase)
        repeated = sum(islice(self._scores, _RECENT_TOKENS)) / _RECENT_TOKENS
        return max(repeated, min(self._run / _FULL_RUN_TOKENS, 1.0))

    def _score(self, phrase: tuple[int, ...]) -> float:
        if (times := self._remembered.count(phrase)) < 2:
            return times / 2
        since = list(islice(self._scores, self._remembered.index(phrase) + 1))
        return 1.0 if since.count(0) <= _MOST_NEW_SHARE * len(since) else 0.5
