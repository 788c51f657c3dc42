import getpass
import json
import socket
import ssl
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.config.loader import load_settings
from tests.support.kubernetes import ApiServer, find_executable, is_reachable, run_container
from tests.support.media import find_free_port
from tests.support.mediamtx import MediaMtx
from tests.support.mosquitto import Subscriber, wait_until

CHART = Path(__file__).parents[2] / "deploy" / "chart"
NAMESPACE = "video"
CORE_API = f"/api/v1/namespaces/{NAMESPACE}"
SECRET = {"MQTT_PASSWORD": "broker $ecret:1", "BENCH_PASSWORD": "p@ss/word#1", "STREAM_KEY": "key"}


def write_values(directory, values):
    path = directory / "values.json"
    path.write_text(json.dumps(values))
    return path


def get_pod_template(server, name):
    return server.send_request(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/site-{name}")["spec"]["template"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_gpu_agent_is_configured(server, directory):
    pod = get_pod_template(server, "agent-yard")["spec"]
    (container,) = pod["containers"]
    assert (pod["runtimeClassName"], container["image"]) == ("nvidia", "narrator:cuda")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert {"name": "NARRATOR_MODEL__DEVICE", "value": "cuda"} in container["env"]
    secret_keys = {item["valueFrom"]["secretKeyRef"]["key"] for item in container["env"] if "valueFrom" in item}
    assert secret_keys == {"MQTT_PASSWORD", "STREAM_KEY"}
    ports = server.send_request(f"{CORE_API}/services/site-agent-yard")["spec"]["ports"]
    assert {(port["port"], port["protocol"]) for port in ports} == {(8443, "TCP"), (1935, "TCP"), (5000, "UDP")}
    config_path = directory / "yard.toml"
    config_path.write_text(server.send_request(f"{CORE_API}/configmaps/site-agent-yard")["data"]["narrator.toml"])
    settings = load_settings(config_path)
    assert (settings.name, settings.capture.frames_per_clip, settings.per_clip) == ("yard", 4, False)


def assert_agent_publishes_to_broker(server, directory, bundle_directory):
    broker = SimpleNamespace(port=find_free_port(), login=("narrator", SECRET["MQTT_PASSWORD"]), tls=None)
    web_port = find_free_port()
    addresses = {
        "listener 1883": f"user {getpass.getuser()}\nlistener {broker.port} 127.0.0.1",
        "mqtt://site-broker:1883": f"mqtt://127.0.0.1:{broker.port}",
        "0.0.0.0:8443": f"127.0.0.1:{web_port}",
    }

    def run_pod(name, **volumes):
        pod = get_pod_template(server, name)["spec"]
        return run_container(server, NAMESPACE, pod, directory / name, volumes=volumes, replacements=addresses)

    with run_pod("broker"):
        wait_until(lambda: is_listening(broker.port))
        with Subscriber(broker) as subscriber, run_pod("agent-workshop", bundle=bundle_directory) as agent:
            wait_until(lambda: subscriber.get_payloads("/workshop/bench/events") or agent.poll() is not None)
            (container,) = get_pod_template(server, "agent-workshop")["spec"]["containers"]
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                request = container[probe]["httpGet"]
                url = f"{request['scheme'].lower()}://127.0.0.1:{web_port}{request['path']}"
                assert is_reachable(url, ssl._create_unverified_context())  # The kubelet does not verify either.
            agent.terminate()
            assert agent.wait(60) == 0
    assert (directory / "agent-workshop/data/state/journal.sqlite").exists()
    log = (directory / "agent-workshop/container.log").read_text()
    assert '"type": "clip"' not in log and not any(password in log for password in list(SECRET.values())[:2])


def test_installed_chart_narrates_a_camera_to_its_broker(tmp_path, narrator):
    with ApiServer(tmp_path) as server, MediaMtx(tmp_path, users={"admin": SECRET["BENCH_PASSWORD"]}) as camera:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        server.send_request("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        server.send_request(f"{CORE_API}/secrets", {"metadata": {"name": "narrator"}, "stringData": SECRET})
        server.send_request(
            "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        )
        values = {
            "agentDefaults": {"settings": {"per_clip": True, "upgrade": {"enabled": False}}},
            "agents": {
                "workshop": {"cameras": {"bench": camera.rtsp_url.replace("://", "://admin:${BENCH_PASSWORD}@")}},
                "yard": {
                    "gpuCount": 1,
                    "bundle": {"claimName": "bundle"},
                    "settings": {"per_clip": False, "capture": {"frames_per_clip": 4}},
                    "cameras": {"helmet": "rtmp+listen://0.0.0.0/live/${STREAM_KEY}", "drone": "udp://0.0.0.0:5000"},
                },
            },
        }
        server.run_helm("install", "site", CHART, "--namespace", NAMESPACE, "--values", write_values(tmp_path, values))

        for name in ("agent-yard", "broker"):  # Admission checks these pods against the restricted standard.
            pod = get_pod_template(server, name) | {"metadata": {"name": name}}
            server.send_request(f"{CORE_API}/pods?dryRun=All", pod)
        assert_gpu_agent_is_configured(server, tmp_path)
        assert_agent_publishes_to_broker(server, tmp_path, narrator.bundle.directory)

        server.run_helm("uninstall", "site", "--namespace", NAMESPACE)
        claims = server.send_request(f"{CORE_API}/persistentvolumeclaims")["items"]
        assert ["deletionTimestamp" in claim["metadata"] for claim in claims] == [False] * 3


def render_chart(directory, values):
    command = [find_executable("helm"), "template", "site", CHART, "--values", write_values(directory, values)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_existing_broker_replaces_mosquitto(tmp_path):
    values = {"agents": {"a": {}}, "broker": {"url": "mqtts://broker.example", "username": ""}}
    manifests = render_chart(tmp_path, values).stdout
    assert "mosquitto" not in manifests and "secretKeyRef" not in manifests
    settings = json.loads(manifests.partition("narrator.toml: ")[2].splitlines()[0])
    assert tomllib.loads(settings)["mqtt"] == {"url": "mqtts://broker.example"}


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({}, "No agents are defined"),
        ({"agents": {"a": {"cameras": {"b": "rtsp://admin:hunter2@camera/"}}}}, "agents.a.cameras.b contains a"),
        ({"agents": {"a": {}}, "broker": {"url": "mqtt://user:hunter2@broker"}}, "broker.url contains a password"),
        ({"agents": {"a": {"settings": {"mqtt": {"password": "hunter2"}}}}}, "mqtt.password"),
        ({"agents": {"a": {"camera": {}}}}, "'camera' not allowed"),
        ({"agents": {"a" * 60: {}}}, "over 63 characters"),
    ],
)
def test_invalid_values_are_rejected(tmp_path, values, expected_message):
    result = render_chart(tmp_path, values)
    assert result.returncode and expected_message in result.stderr and "hunter2" not in result.stderr
