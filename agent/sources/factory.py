"""Creates sources from source specifications, without connecting to them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from agent.config.capture import CaptureSettings
from agent.errors import NarratorError
from agent.media.limits import MAX_FILES, MAX_SOURCES
from agent.sources.base import Source
from agent.sources.demo import DemoSource
from agent.sources.device import CameraSource
from agent.sources.file import FileSource
from agent.sources.http import HttpSource
from agent.sources.imports import create_import_sources
from agent.sources.listeners import RtmpListener, UdpSource
from agent.sources.live import LiveSource
from agent.sources.login import LoginThrottle
from agent.sources.names import check_unique_names, sanitize_name, validate_name
from agent.sources.network import RtmpSource, RtspSource, TcpSource
from agent.sources.whip import WhipSource
from agent.utils.redaction import redact_secrets
from agent.utils.urls import Url, parse_url

_PULL_SOURCES: dict[str, Callable[[str, Url, CaptureSettings], LiveSource]] = {
    "rtsp": RtspSource,
    "rtsps": RtspSource,
    "rtmp": RtmpSource,
    "rtmps": RtmpSource,
    "http": HttpSource,
    "https": HttpSource,
}
_PUSH_SCHEMES = ("whip", "rtmp+listen", "udp")
_SCHEMES_WITHOUT_LOGIN = ("tcp", *_PUSH_SCHEMES)
_SCHEMES = (*_PULL_SOURCES, "whep+http", "whep+https", *_SCHEMES_WITHOUT_LOGIN)
_LISTENER_HINT = ", where HOST is 127.0.0.1 for this machine alone or 0.0.0.0 for the whole network"

type _Throttles = defaultdict[tuple[str, str], LoginThrottle]


def open_sources(specs: Sequence[str], settings: CaptureSettings) -> list[Source]:
    """Create the sources for `[NAME=]PATH|CAMERA|URL` specifications. Raises NarratorError for an invalid one."""
    if len(specs) > MAX_FILES:
        raise NarratorError(f"{len(specs)} sources exceed the limit of {MAX_FILES}. Split them among several runs.")
    if settings.ca_file and not settings.ca_file.is_file():
        raise NarratorError(f"capture.ca_file {settings.ca_file} does not exist. Correct the path.")
    sources: list[Source] = []
    imports: list[tuple[str | None, Path]] = []
    throttles: _Throttles = defaultdict(LoginThrottle)
    for name, target in map(_split_name, specs):
        path = _find_existing_path(target)
        if path and (path.is_file() or path.is_dir()):
            imports.append((name, path))
        else:
            sources.append(_create_source(name, target, path, settings, throttles))
    if (count := len(sources) + len({name for name, _ in imports})) > MAX_SOURCES:
        raise NarratorError(f"{count} sources exceed the limit of {MAX_SOURCES}. Split them among several runs.")
    sources += create_import_sources(imports, settings)
    check_unique_names(source.name for source in sources)
    return sources


def _split_name(spec: str) -> tuple[str | None, str]:
    name, separator, target = spec.partition("=")
    if not separator or _find_existing_path(spec) or re.search(r"[:/\\]", name):
        return None, spec
    return validate_name(name), target


def _find_existing_path(target: str) -> Path | None:
    # os.path, because pathlib raises for a name that is too long or a user that is unknown.
    candidates = (target, os.path.expanduser(target))  # noqa: PTH111
    return next((Path(path) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def _create_source(
    name: str | None, target: str, path: Path | None, settings: CaptureSettings, throttles: _Throttles
) -> Source:
    if path is not None and not path.is_char_device():
        return FileSource(name or sanitize_name(path.stem), path, settings)
    target = target.strip()
    if re.fullmatch(r"[0-9]{1,3}|/dev/video[0-9]+|/dev/v4l/.+", target) or (path and "video" in path.resolve().name):
        default_name = re.sub(r"^(?:video)?([0-9]+)$", r"camera\1", Path(target).name)
        return CameraSource(name or sanitize_name(default_name), target, settings)
    if path is not None:
        raise NarratorError(f"{path} is not a camera. Give a device such as /dev/video0.")
    if target == "demo":
        return DemoSource(name or "demo", settings)
    if "://" in target:
        return _create_url_source(name, parse_url(target), settings, throttles)
    # It may be a mistyped URL, so everything before the last "@" could be a password.
    redacted_target = redact_secrets(re.sub(r"(:).*(@)|(\?)[^=]*(=).*", r"\1\3***\2", target, flags=re.DOTALL))
    raise NarratorError(
        f"There is no file {redacted_target!r}. Give a video's path, a camera's number or a URL such as rtsp://HOST/PATH."
    )


def _create_url_source(name: str | None, url: Url, settings: CaptureSettings, throttles: _Throttles) -> Source:
    if url.scheme not in _SCHEMES:
        raise NarratorError(f"{url.scheme}:// sources are not supported. Use a path, or one of {', '.join(_SCHEMES)}.")
    if not url.host:
        hint = _LISTENER_HINT if url.scheme in _PUSH_SCHEMES else ""
        raise NarratorError(f"The {url.scheme} URL has no host. Write it as {url.scheme}://HOST:PORT{hint}.")
    name = name or _derive_name(url)
    url = url.expand_variables(os.environ)  # After naming, because names are published.
    if url.scheme not in _SCHEMES_WITHOUT_LOGIN:
        source = _create_pull_source(name, url, settings)
        if url.username is not None:
            # A recorder counts the failed logins of all its channels together.
            source.login_throttle = throttles[url.host, url.encoded_login]
        return source
    if url.username is not None:
        raise NarratorError(f"A {url.scheme} URL takes no user name or password. Remove them.")
    if url.scheme == "rtmp+listen":
        return RtmpListener(name, url, settings)
    if url.port is None:
        raise NarratorError(f"The {url.scheme} URL has no port. Write it as {url.scheme}://{url.address}:PORT.")
    if url.scheme == "tcp":
        return TcpSource(name, url, settings)
    if url.scheme == "udp":
        return UdpSource(name, url, settings)
    return WhipSource(name, url.host, url.port, url.path or "/whip", settings)


def _create_pull_source(name: str, url: Url, settings: CaptureSettings) -> LiveSource:
    if url.scheme in _PULL_SOURCES:
        return _PULL_SOURCES[url.scheme](name, url, settings)
    from agent.sources.whep import WhepSource

    return WhepSource(name, url, settings)


def _derive_name(url: Url) -> str:
    """Names are published, so only the address and path segments too short to be keys are used."""
    parts = [] if url.scheme.startswith("rtmp") else url.path.split("/")
    short_parts = [part for part in parts if re.fullmatch(r"[\w.-]{1,12}", part)]
    return sanitize_name("-".join([url.address, *short_parts]))
