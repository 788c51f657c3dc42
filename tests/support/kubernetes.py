"""A real kube-apiserver and etcd on loopback, and a stand-in for the kubelet that runs a container as a process."""

import base64
import json
import os
import re
import secrets
import shutil
import ssl
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.media import find_free_port
from tests.support.mosquitto import create_certificates, wait_until


def find_executable(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH; scripts/test installs it")


@contextmanager
def start_process(command, log_path, environment=None):
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log_path.read_text()[-2000:], file=sys.stderr)  # pytest shows it if the test fails.


def is_reachable(request, context):
    try:
        with urllib.request.urlopen(request, context=context, timeout=10):
            return True
    except OSError:
        return False


class ApiServer:
    """A context manager. With no controller manager and no kubelet, it validates and stores objects only."""

    def __init__(self, directory):
        self._directory = directory
        self._tls = create_certificates(directory)
        self._tls_context = ssl.create_default_context(cafile=self._tls.ca_file)
        self._tls_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._port = find_free_port()
        self._url = f"https://127.0.0.1:{self._port}"
        self._token = secrets.token_hex()
        self._stack = ExitStack()

    def __enter__(self):
        directory = self._directory
        (directory / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        etcd_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
        etcd_command = [
            find_executable("etcd"),
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            "--unsafe-no-fsync",
        ]
        server_command = [
            find_executable("kube-apiserver"),
            f"--etcd-servers={etcd_url}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._tls.cert_file}",
            f"--tls-private-key-file={self._tls.key_file}",
            f"--token-auth-file={directory / 'tokens.csv'}",
            f"--service-account-issuer={self._url}",
            f"--service-account-key-file={self._tls.cert_file}",
            f"--service-account-signing-key-file={self._tls.key_file}",
            "--service-cluster-ip-range=10.43.0.0/16",
            "--disable-admission-plugins=ServiceAccount",  # Its default account would come from a controller.
        ]
        with ExitStack() as stack:
            stack.enter_context(start_process(etcd_command, directory / "etcd.log"))
            server = stack.enter_context(start_process(server_command, directory / "kube-apiserver.log"))
            request = self._create_request("/readyz")
            wait_until(lambda: server.poll() is not None or is_reachable(request, self._tls_context), 120)
            assert server.poll() is None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info):
        self._stack.close()

    def send_request(self, path, body=None):
        """GET `path`, or POST `body` to it. Returns the response's JSON."""
        with urllib.request.urlopen(self._create_request(path, body), context=self._tls_context) as response:
            return json.load(response)

    def run_helm(self, *arguments):
        environment = os.environ | {
            "HOME": str(self._directory),
            "KUBECONFIG": os.devnull,
            "HELM_KUBEAPISERVER": self._url,
            "HELM_KUBETOKEN": self._token,
            "HELM_KUBECAFILE": str(self._tls.ca_file),
        }
        subprocess.run([find_executable("helm"), *map(str, arguments)], env=environment, check=True)

    def _create_request(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        return urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)


@contextmanager
def run_container(server, namespace, pod, root_directory, *, volumes, replacements):
    """Run the command of the only container of the pod spec `pod`, with its variables and ConfigMaps from `server`.

    Mount paths move under `root_directory`, except those of the `volumes`, which maps names to directories.
    `replacements` maps further strings, such as addresses, to their local equivalents.
    """
    (container,) = pod["containers"]
    directories = {
        mount["name"]: volumes.get(mount["name"], root_directory / mount["name"]) for mount in container["volumeMounts"]
    }
    replacements = replacements | {
        mount["mountPath"]: str(directories[mount["name"]]) for mount in container["volumeMounts"]
    }
    pattern = re.compile(rf"(?<![\w/])(?:{'|'.join(map(re.escape, replacements))})")

    def localize_text(text):
        return pattern.sub(lambda match: replacements[match[0]], text)

    def read_data(resource, name):
        return server.send_request(f"/api/v1/namespaces/{namespace}/{resource}/{name}")["data"]

    for volume in pod["volumes"]:
        directory = directories[volume["name"]]
        directory.mkdir(parents=True, exist_ok=True)
        if "configMap" in volume:
            for name, text in read_data("configmaps", volume["configMap"]["name"]).items():
                (directory / name).write_text(localize_text(text))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    for variable in container["env"]:
        if "value" in variable:
            environment[variable["name"]] = localize_text(variable["value"])
        else:
            reference = variable["valueFrom"]["secretKeyRef"]
            encoded_value = read_data("secrets", reference["name"])[reference["key"]]
            environment[variable["name"]] = base64.b64decode(encoded_value).decode()
    command = list(map(localize_text, container["command"]))
    with start_process(command, root_directory / "container.log", environment) as process:
        yield process
