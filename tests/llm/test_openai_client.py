import base64
import ssl
import subprocess

import pytest

from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.llm.openai_client import OpenAIClient
from tests.support.chat_server import DEFAULT_DESCRIPTION, ChatServer, make_completion


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    recorded_delays = []
    monkeypatch.setattr("agent.llm.openai_client.time.sleep", recorded_delays.append)
    return recorded_delays


def create_client(url, **settings):
    return OpenAIClient(load_settings(upgrade={"endpoint": url, "vision_model": "vision", **settings}).upgrade)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_describe_sends_image_and_api_key_for_any_url_suffix(suffix):
    with ChatServer() as server:
        client = create_client(
            server.url.removesuffix("/v1") + suffix, api_key="sk-secret\n", language_model="language"
        )
        assert client.describe(b"image", "What?", 20) == DEFAULT_DESCRIPTION
        client.complete("List.", 20)
    assert [request["model"] for request in server.requests] == ["vision", "language"]
    image = server.requests[0]["messages"][0]["content"][0]["image_url"]["url"]
    assert image == "data:image/jpeg;base64," + base64.b64encode(b"image").decode()
    assert (server.headers[0]["path"], server.headers[0]["Authorization"]) == (
        "/v1/chat/completions",
        "Bearer sk-secret",
    )


def test_client_honours_retry_after_and_retries_server_errors(delays):
    with ChatServer((429, {}, {"Retry-After": 7}), (503, b"busy"), make_completion("Hello")) as server:
        assert create_client(server.url).complete("Hi", 5) == "Hello"
    assert len(delays) == 2 and delays[0] == 7


@pytest.mark.parametrize(
    ("reply", "request_count", "message"),
    [
        ((429, {"error": {"message": "Slow down"}}), 3, "429: Slow down"),
        ((429, {}, {"Retry-After": 9999}), 1, "429"),
        ((429, {"error": {"code": "insufficient_quota"}}), 1, "quota"),
        ((401, {"error": {"message": "Bad key sk-secret"}}), 1, "api_key"),
        ((404, {"error": {"message": "No model vision for sk-secret"}}), 1, "No model vision"),
        ((302, b"", {"Location": "/elsewhere"}), 1, "302"),
        ((200, b"<html>"), 1, "other than a chat completion"),
        ((200, {"choices": []}), 1, "other than a chat completion"),
        (make_completion(7), 1, "other than a chat completion"),
        (make_completion(None), 1, "empty"),
        (make_completion("<think>Hm", "length"), 2, "instruct model"),
        (make_completion("The user wants", "length"), 2, "instruct model"),
        (make_completion("Hm.</think>"), 1, "empty"),
        ((429, {}, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}), 1, "429"),
    ],
)
def test_client_error_names_the_cause_without_the_api_key(reply, request_count, message):
    with ChatServer(*[reply] * 5) as server, pytest.raises(NarratorError, match=message) as failure:
        create_client(server.url, api_key="sk-secret").complete("Hi", 5)
    assert len(server.requests) == request_count and "sk-secret" not in str(failure.value)


@pytest.mark.parametrize(
    ("message", "expected_keys"),
    [("Use 'max_completion_tokens' instead.", {"max_completion_tokens"}), ("Unsupported: temperature", {"max_tokens"})],
)
def test_client_remembers_a_rejected_parameter(message, expected_keys):
    with ChatServer((400, {"error": {"message": message}}), make_completion("One"), make_completion("Two")) as server:
        client = create_client(server.url)
        assert [client.complete("Hi", 5), client.complete("Hi", 5)] == ["One", "Two"]
    assert [request.keys() for request in server.requests[1:]] == [{"model", "messages", *expected_keys}] * 2


def test_client_sends_no_seed():
    with ChatServer() as server:
        create_client(server.url).complete("Hi", 5)
    assert server.requests[0].keys() == {"model", "messages", "max_tokens", "temperature"}


@pytest.mark.parametrize(
    "content",
    ["<think>Hm.</think> Hello", "Hm, is it 9:30?\n</think>\n\nHello", "[THINK]Hm.[/THINK]Hello", [{"text": "Hello"}]],
)
def test_client_returns_only_the_text_after_the_reasoning(content):
    with ChatServer(make_completion(content)) as server:
        assert create_client(server.url).complete("Hi", 5) == "Hello"


@pytest.mark.parametrize("truncated_content", ["The user wants a greeting, so", "<think>The user", None])
def test_client_raises_and_remembers_the_token_limit_of_a_reasoning_model(truncated_content):
    complete_reply = make_completion("The user wants a greeting.</think>Hello")
    with ChatServer(make_completion(truncated_content, "length"), complete_reply, complete_reply) as server:
        client = create_client(server.url)
        assert [client.complete("Hi", 5), client.complete("Hi", 5)] == ["Hello", "Hello"]
    assert [request["max_tokens"] for request in server.requests] == [10, 2010, 2010]


@pytest.mark.parametrize("first_reply", [make_completion("Hello"), make_completion("The person is mopping", "length")])
def test_client_accepts_truncated_replies_from_a_model_that_does_not_reason(first_reply):
    with ChatServer(first_reply, make_completion("first mop floor, wring", "length")) as server:
        client = create_client(server.url)
        client.describe(b"image", "What?", 5, "The person is")
        assert client.complete("List.", 5) == "first mop floor, wring"
    assert len(server.requests) == 2


def test_client_accepts_an_endless_list_from_an_unknown_model():
    with ChatServer(make_completion("hold rope, hold rope, hold", "length")) as server:
        assert create_client(server.url).complete("List.", 5, "Actions:") == "hold rope, hold rope, hold"
    assert len(server.requests) == 1


def test_retry_after_date_is_relative_to_the_servers_clock(delays):
    headers = {"Date": "Wed, 21 Oct 2015 07:28:00 GMT", "Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT"}
    with ChatServer((503, {}, headers), (429, {}, {"Retry-After": "soon"}), make_completion("Hello")) as server:
        assert create_client(server.url).complete("Hi", 5) == "Hello"
    assert delays[0] == 30 and delays[1] < 5


def test_https_endpoint_needs_its_certificate_authority(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ChatServer(make_completion("Hello"), tls_context=context) as server:
        with pytest.raises(NarratorError, match=r"untrusted certificate.*upgrade.ca_file"):
            create_client(server.url).complete("Hi", 5)
        assert create_client(server.url, ca_file=certificate).complete("Hi", 5) == "Hello"
    assert len(server.requests) == 1


def test_client_reports_timeout_and_connection_errors_without_the_password():
    with ChatServer() as server:
        server.reply_allowed.clear()
        with pytest.raises(NarratorError, match="in time"):
            create_client(server.url, timeout_seconds=0.3).complete("Hi", 5)
    with pytest.raises(NarratorError, match=r"127.0.0.1:\d+ cannot be reached") as failure:
        create_client(server.url.replace("//", "//me:p@ss#word@")).complete("Hi", 5)
    assert "word" not in str(failure.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"endpoint": "localhost:11434", "vision_model": "vision"}, "http://HOST"),
        ({"endpoint": "http://localhost:11434"}, "vision_model"),
        ({"api_key": "two\nlines"}, "line break"),
    ],
)
def test_invalid_upgrade_settings_are_rejected(settings, message):
    with pytest.raises(NarratorError, match=message):
        load_settings(upgrade=settings)
