"""What the benchmark needs of its models. Any object with these methods will do.

To be used with a `cache`, it also needs a `name`: text that changes whenever its answers would.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


class Detector(Protocol):
    """Finds named things in a picture."""

    def detect(self, image: "Image", names: Sequence[str]) -> Sequence[Sequence[float] | None]:
        """Return each name's best box, as (x1, y1, x2, y2) in pixels, or None if it is absent."""


class Judge(Protocol):
    """Answers questions about a picture, in text."""

    def ask(self, image: "Image | None", questions: Sequence[str], max_tokens: int) -> Sequence[str]:
        """Answer each question on its own. Without an image, they are about their own text."""


class Matcher(Protocol):
    """Scores how well a picture fits a name, to choose between two boxes."""

    def match(self, image: "Image", names: Sequence[str]) -> Sequence[float]:
        """Return how like the image each name is, as a cosine similarity."""
