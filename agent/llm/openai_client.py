"""Models behind an OpenAI-compatible API, such as Ollama's, llama.cpp's or vLLM's."""

import base64
import http.client
import json
import re
import ssl
import time
import urllib.error
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, replace
from email.message import Message
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from agent.config.upgrade import UpgradeSettings
from agent.errors import NarratorError
from agent.utils.concurrency import iter_backoff_delays
from agent.utils.tls import create_client_tls_context
from agent.utils.urls import parse_url

_MAX_ATTEMPTS = 3
_MAX_RESPONSE_BYTES = 1_000_000
_COMPLETIONS_PATH = "/chat/completions"
# A reasoning model counts its reasoning against the token limit.
_REASONING_TOKENS = 2000
_REASONING_START = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]")
_REASONING_END = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]")
# Untagged reasoning is prose about the task, sometimes in another language. A repetition loop is neither.
_REASONING_WORDS = re.compile(
    r"\b(?:i|me|we|let|user|need|should|think\w*|okay|alright|hmm|wait|so|first|maybe|analy\w+|question|request|image)\b"
    r"|[^\W\x00-\x7f]",
    re.IGNORECASE,
)


@dataclass(slots=True)
class _ModelTraits:
    """What earlier responses have shown about one of the endpoint's models."""

    is_reasoning: bool | None = None
    """None while it is unknown."""
    needs_max_completion_tokens: bool = False
    rejects_temperature: bool = False


@dataclass(frozen=True, slots=True)
class _Completion:
    text: str
    """The reply without any reasoning that is marked as such."""
    has_reasoning: bool
    is_truncated: bool


class _RequestError(Exception):
    def __init__(self, cause: str, remedy: str, *, retry_after: float | None = None) -> None:
        """`retry_after` is in seconds, or None if a retry cannot succeed."""
        self.cause, self.remedy, self.retry_after = cause, remedy, retry_after


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """The API key and the frames go only to the configured URL."""

    def redirect_request(self, *_: Any) -> None:
        return None


class OpenAIClient:
    """Sends no `seed`: several servers reject it, and at temperature 0 it has no effect."""

    def __init__(self, settings: UpgradeSettings) -> None:
        assert settings.endpoint is not None
        url = parse_url(settings.endpoint.get_secret_value())
        base_path = url.path.rstrip("/").removesuffix(_COMPLETIONS_PATH) if url.path.strip("/") else "/v1"
        path = base_path + _COMPLETIONS_PATH
        self._url = replace(url, path=path, username=None, password=None).to_encoded_string()
        self._address = url.address
        self._vision_model = settings.vision_model or settings.language_model
        self._language_model = settings.language_model or settings.vision_model
        # An upgrade makes two requests, and each should report its own timeout before the worker is killed.
        self._timeout_seconds = settings.timeout_seconds * 0.45
        self._headers = {"Content-Type": "application/json", "User-Agent": "vlog-narrator"}
        self._secrets = [url.password, url.query]
        if settings.api_key:
            self._secrets.append(key := settings.api_key.get_secret_value())
            self._headers["Authorization"] = f"Bearer {key}"
        elif url.username:
            credentials = base64.b64encode(f"{url.username}:{url.password or ''}".encode()).decode()
            self._headers["Authorization"] = f"Basic {credentials}"
        self._traits: defaultdict[str | None, _ModelTraits] = defaultdict(_ModelTraits)
        try:
            tls_handler = urllib.request.HTTPSHandler(context=create_client_tls_context(settings.ca_file))
        except OSError as error:
            raise NarratorError(f"Cannot load {settings.ca_file}: {error}. Check upgrade.ca_file.") from None
        # A proxy that is configured for downloads must not receive the frames.
        self._opener = urllib.request.build_opener(_NoRedirectHandler, urllib.request.ProxyHandler({}), tls_handler)

    def prepare_models(self) -> None:
        """The server manages its own models."""

    def unload_models(self) -> bool:
        return False

    def complete(self, prompt: str, max_tokens: int, prefill: str = "") -> str:
        return self._request_completion(self._language_model, prompt, max_tokens, prefill)

    def describe(self, jpeg: bytes, prompt: str, max_tokens: int, prefill: str = "") -> str:
        image_url = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
        text = f'{prompt} Begin with "{prefill}".' if prefill else prompt
        content = [{"type": "image_url", "image_url": image_url}, {"type": "text", "text": text}]
        return self._request_completion(self._vision_model, content, max_tokens, prefill)

    def _request_completion(self, model: str | None, content: object, max_tokens: int, prefill: str) -> str:
        """Return the answer, never the reasoning.

        Some chat templates put the opening <think> tag in the prompt, so reasoning that is cut off by the token limit
        has no tag at all. If a truncated reply may be reasoning, it is requested again with a higher limit.
        """
        traits = self._traits[model]
        deadline = time.monotonic() + self._timeout_seconds
        answer_tokens = 2 * max_tokens  # The API has no prefill, so allow tokens for the model to write it.
        token_limits = [answer_tokens + _REASONING_TOKENS]
        if not traits.is_reasoning:
            token_limits.insert(0, answer_tokens)
        for token_limit in token_limits:
            completion = self._request_with_retries(model, content, token_limit, deadline)
            starts_as_answer = bool(prefill) and completion.text.startswith(prefill)
            if completion.has_reasoning:
                traits.is_reasoning = True
            elif traits.is_reasoning is None and (starts_as_answer or not completion.is_truncated):
                traits.is_reasoning = False
            may_be_reasoning = traits.is_reasoning
            if may_be_reasoning is None:
                may_be_reasoning = bool(_REASONING_WORDS.search(completion.text))
            if completion.is_truncated and may_be_reasoning:
                continue
            if not completion.text:
                raise NarratorError(f"{self._address} sent an empty reply. Try another model.")
            return completion.text
        raise NarratorError(f"{self._address} did not finish its reply in {token_limit} tokens. Use an instruct model.")

    def _request_with_retries(
        self, model: str | None, content: object, token_limit: int, deadline: float
    ) -> _Completion:
        delays = iter_backoff_delays(1, 8)
        attempt_count = 0
        while True:
            try:
                return _parse_completion(self._post_request(model, content, token_limit, deadline))
            except _RequestError as error:
                attempt_count += 1
                delay = max(error.retry_after or 0, next(delays))
                if error.retry_after is None or attempt_count == _MAX_ATTEMPTS or time.monotonic() + delay > deadline:
                    cause = self._redact_secrets(error.cause)
                    raise NarratorError(f"{self._address} {cause}. {error.remedy}") from None
                time.sleep(delay)

    def _post_request(self, model: str | None, content: object, token_limit: int, deadline: float) -> bytes:
        """If the server rejects a parameter that has an alternative, remember that and repeat the request."""
        traits = self._traits[model]
        body: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": content}]}
        if traits.needs_max_completion_tokens:
            # OpenAI's reasoning models require this name, which Ollama lacks, and accept no temperature.
            body["max_completion_tokens"] = token_limit + _REASONING_TOKENS
        else:
            body["max_tokens"] = token_limit
            if not traits.rejects_temperature:
                body["temperature"] = 0
        status, headers, response_body = self._send_json(body, max(deadline - time.monotonic(), 0.1))
        if status < 300:
            return response_body
        detail = response_body[:4000].decode(errors="replace")
        if status in (400, 422) and "max_tokens" in body and "max_completion_tokens" in detail:
            traits.needs_max_completion_tokens = True
        elif status in (400, 422) and "temperature" in body and "temperature" in detail:
            traits.rejects_temperature = True
        else:
            raise _create_http_error(status, detail, headers)
        return self._post_request(model, content, token_limit, deadline)

    def _send_json(self, body: dict[str, Any], timeout_seconds: float) -> tuple[int, Message, bytes]:
        """Return the status, headers and body of the response, whatever its status."""
        request = urllib.request.Request(self._url, json.dumps(body).encode(), self._headers)
        try:
            try:
                response = self._opener.open(request, timeout=timeout_seconds)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, response.headers, response.read(_MAX_RESPONSE_BYTES)
        except (OSError, http.client.HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                raise _RequestError("did not answer in time", "Check it, or raise upgrade.timeout_seconds.") from None
            if isinstance(reason, ssl.SSLCertVerificationError):
                cause = f"has an untrusted certificate: {reason.verify_message}"
                raise _RequestError(cause, "Check upgrade.ca_file, the hostname and the clock.") from None
            raise _RequestError(f"cannot be reached: {reason}", "Check upgrade.endpoint.", retry_after=0) from None

    def _redact_secrets(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return " ".join(text.split())[:240].rstrip(".")


def _parse_completion(response_body: bytes) -> _Completion:
    try:
        choice = json.loads(response_body)["choices"][0]
        message = choice["message"]
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        *closed_reasoning, remainder = _REASONING_END.split(content)
        text, *unclosed_reasoning = _REASONING_START.split(remainder)
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise _RequestError("sent something other than a chat completion", "Check upgrade.endpoint.") from None
    # A server that parses the tags itself returns the reasoning in a separate field, or hides it.
    is_truncated = choice.get("finish_reason") == "length"
    is_hidden = message.get("reasoning_content") or message.get("reasoning") or (is_truncated and not text.strip())
    return _Completion(text.strip(), bool(closed_reasoning or unclosed_reasoning or is_hidden), is_truncated)


def _parse_retry_after(headers: Message) -> float:
    """Return seconds. A date counts from the server's Date header, because this device's clock may be wrong."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        retry_date, server_date = parsedate_tz(value), parsedate_tz(headers.get("Date", ""))
        now = mktime_tz(server_date) if server_date else time.time()
        return max(mktime_tz(retry_date) - now, 0) if retry_date else 0
    except ValueError, OverflowError:
        return 0


def _create_http_error(status: int, detail: str, headers: Message) -> _RequestError:
    if status in (401, 403):
        return _RequestError(f"refused the key ({status})", "Check upgrade.api_key.")
    if "insufficient_quota" in detail:
        return _RequestError("reports that the account's quota is exhausted", "Add credit, or use another endpoint.")
    message = re.search(r'"(?:message|error|detail|msg)"\s*:\s*"((?:[^"\\]|\\.)*)"', detail)
    cause = f"answered {status}" + (f": {message[1]}" if message else "")
    if status in (408, 409, 429) or status >= 500:
        remedy = "Check its log and its models." if status == 500 else "Check its load and limits."
        return _RequestError(cause, remedy, retry_after=_parse_retry_after(headers))
    return _RequestError(cause, "Check upgrade.endpoint and the models' names.")
