"""Source names, which appear in events, MQTT topics and file names."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable

from agent.errors import NarratorError

_MAX_NAME_LENGTH = 64


def validate_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{_MAX_NAME_LENGTH}}}", name):
        raise NarratorError(
            f"{name!r} cannot name a source. Use up to {_MAX_NAME_LENGTH} ASCII letters, digits, '-' and '_'."
        )
    return name


def sanitize_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")
    if name and text.isascii() and len(name) <= _MAX_NAME_LENGTH:
        return name
    # The removed characters may be all that distinguishes two sources, so a checksum is appended.
    return f"{name[: _MAX_NAME_LENGTH - 9] or 'video'}-{zlib.crc32(os.fsencode(text)):08x}"


def check_unique_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise NarratorError(f"Two sources are both named {name}. Give each its own name, as NAME=SOURCE.")
