"""How a scenario or a kernel's description names a format."""

from typing import Annotated

from pydantic import BeforeValidator

from hwbed.emu.formats.block_formats import get_format

FormatName = Annotated[str, BeforeValidator(lambda name: get_format(name).name)]
