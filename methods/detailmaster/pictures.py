"""Finds and reads pictures, and makes the views of them that a judge sees."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from hwbed.core.errors import InputError
from hwbed.core.io.files import unreadable
from hwbed.methods.detailmaster.boxes import Box
from hwbed.methods.detailmaster.items import SUFFIXES

Picture = Image.Image | Path | str
_PROGRAMS = ("EPS", "IPTC")  # The second may wrap the first.


def stem(name: str) -> str:
    """Drop picture suffixes. The benchmark's keys end in .jpg, whatever the generator writes."""
    while name.lower().endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def require_own_stems(keys: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for key in keys:
        if (other := first.setdefault(stem(key), key)) != key:
            raise InputError(f"{other} and {key} would share one picture in a folder. Change one's image_id.")


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    except OSError as error:
        raise unreadable(folder, error) from error


def find_pictures(images: str | Path | Mapping[str, Picture], keys: Collection[str]) -> dict[str, Picture]:
    """Return the picture of each key that has one. It is an error if none has."""
    found: dict[str, Picture] = {}
    if isinstance(images, Mapping):
        found = {key: images[key] for key in keys if key in images}
        remedy = f"Give the first under the key '{next(iter(keys))}'."
    else:
        require_own_stems(keys)
        files: dict[str, list[Path]] = {}
        for file in files_in(Path(images)):
            files.setdefault(stem(file.name), []).append(file)
        for key in keys:
            if len(own := files.get(stem(key), [])) > 1:
                raise InputError(f"both {own[0]} and {own[1].name} are pictures of {key}. Keep one.")
            found |= dict.fromkeys([key], own[0]) if own else {}
        remedy = f"In {images}, the first would be named {stem(next(iter(keys)))}.png, or .jpg."
    if not found:
        raise InputError(f"no record has a picture. {remedy}")
    return found


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting it directly would clip it to white.
        image = image.point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def opened(picture: Picture) -> Image.Image:
    """Return the picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    if isinstance(picture, Image.Image):
        return _upright_rgb(picture)
    if not isinstance(picture, str | Path):
        raise TypeError(f"a picture is a path or a PIL image; got {type(picture).__name__}.")
    Image.init()
    try:
        # Pillow goes by a file's contents, and would hand PostScript to Ghostscript, which runs it.
        with Image.open(picture, formats=[kind for kind in Image.ID if kind not in _PROGRAMS]) as image:
            return _upright_rgb(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise unreadable(Path(picture), error) from error


def fingerprint(image: Image.Image | None) -> str:
    if image is None:
        return ""
    return hashlib.sha256(f"{image.mode}{image.size}".encode() + image.tobytes()).hexdigest()


def outlined(image: Image.Image, boxes: Iterable[Box]) -> Image.Image:
    copy = image.copy()
    for x1, y1, x2, y2 in boxes:
        width = max(2, round(max(image.size) / 170))
        ImageDraw.Draw(copy).rectangle((x1, y1, x2 - 1, y2 - 1), outline="red", width=width)
    return copy
