"""The cluster's API: Jobs, their pods, and streams to the processes in them."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import pydantic
import urllib3
import websocket
from kubernetes import client, config, watch
from kubernetes.stream import ws_client

from toolgym.errors import InfrastructureError, InputError, describe
from toolgym_sandboxes.backends.kubernetes.manifests import CONTAINER, NAME_LABEL, POLICY, VARIABLE, Settings

_SOON = {"_request_timeout": 30}
_CONNECTIONS = 256
_FRAME_BYTES = 2**20
_INPUT, _STATUS = b"\0", b"\3"  # a frame's first byte is its channel
_HOPELESS = ("ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_FAULTS = (client.ApiException, config.ConfigException, urllib3.exceptions.HTTPError)


@contextmanager
def cluster_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (*_FAULTS, websocket.WebSocketException, OSError) as error:
        cause = describe(error, 200)
        with suppress(AttributeError, TypeError, ValueError, KeyError):
            cause = json.loads(error.body)["message"]  # type: ignore[union-attr]
        raise InfrastructureError(f"Kubernetes failed to {doing}: {cause}") from error


class Cluster:
    """The cluster of your kubeconfig's current context or, in a pod with none, that pod's."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._configuration = settings, client.Configuration()
        with cluster_errors("find a cluster; set KUBECONFIG"):
            own = self._load_credentials()
        self.namespace = settings.namespace or own or "default"
        self._configuration.connection_pool_maxsize = _CONNECTIONS
        self._api = client.ApiClient(self._configuration)
        self._core, self._batch = client.CoreV1Api(self._api), client.BatchV1Api(self._api)

    def _load_credentials(self) -> str:
        """Return the namespace that goes with them."""
        file = os.environ.get("KUBECONFIG") or "~/.kube/config"  # the client reads it only at its import
        try:
            config.load_kube_config(file, client_configuration=self._configuration)
            return str(config.list_kube_config_contexts(file)[1]["context"].get("namespace", ""))
        except config.ConfigException:
            if not Path(_OWN_NAMESPACE).exists():
                raise
            config.load_incluster_config(self._configuration)
            return Path(_OWN_NAMESPACE).read_text("utf-8").strip()

    def require_policy(self) -> None:
        """An administrator may have made it, for an account that can only read it."""
        network, name = client.NetworkingV1Api(self._api), POLICY["metadata"]["name"]
        with cluster_errors(f"set the network policy {name} in {self.namespace}"):
            try:
                network.create_namespaced_network_policy(self.namespace, POLICY, **_SOON)
            except client.ApiException as error:
                if error.status not in (403, 409):
                    raise
                found = network.read_namespaced_network_policy(name, self.namespace, **_SOON)
                if self._api.sanitize_for_serialization(found.spec) != POLICY["spec"]:
                    raise InfrastructureError(f"the network policy {name} was changed; delete it") from None

    def create(self, job: Mapping[str, Any]) -> None:
        with cluster_errors(f"create a Job in {self.namespace}"):
            try:
                self._batch.create_namespaced_job(self.namespace, job, field_validation="Strict", **_SOON)
            except pydantic.ValidationError as error:
                fault = error.errors()[0]
                raise InputError(f"{VARIABLE}: `pod` has a bad {fault['loc'][-1]}: {fault['msg']}") from None

    def extend(self, job: str, seconds: int) -> None:
        with cluster_errors("set a Job's deadline"):
            change = [{"op": "replace", "path": "/spec/activeDeadlineSeconds", "value": seconds}]
            self._batch.patch_namespaced_job(job, self.namespace, change, **_SOON)

    def delete(self, job: str) -> None:
        with suppress(*_FAULTS, OSError):  # it has ended by itself, or will at its deadline
            self._batch.delete_namespaced_job(job, self.namespace, propagation_policy="Background", **_SOON)

    def running_pod(self, job: str, closed: threading.Event) -> Any:
        """Wait for the Job's pod. One that cannot be scheduled has time for the cluster to grow."""
        until, state = time.monotonic() + self._settings.start_seconds, ""
        options = {"label_selector": f"{NAME_LABEL}={job}", "timeout_seconds": 2, **_SOON}
        options["resource_version"] = "0"  # from the API's cache: waiting for the newest state can time out
        with cluster_errors("start a pod"):
            while time.monotonic() < until and not closed.is_set():
                for event in watch.Watch().stream(self._core.list_namespaced_pod, self.namespace, **options):
                    pod = event["object"]
                    if pod.metadata.deletion_timestamp or event["type"] == "DELETED":
                        raise InfrastructureError("the pod was deleted before it started")
                    if any(own.state.running for own in pod.status.container_statuses or ()):
                        return pod
                    state = _state_of(pod)
                    if pod.status.phase in ("Failed", "Succeeded") or state.startswith(_HOPELESS):
                        raise InfrastructureError(f"the pod did not start: {state}")
            if closed.is_set():
                raise InfrastructureError("the pool of sandboxes is closed")
            cause = state or self._last_event(job)
        raise InfrastructureError(f"no pod started in {self._settings.start_seconds} s: {cause}")

    def stream(self, pod: str, command: Sequence[str] = ()) -> "Stream":
        """Start the command, or with none, attach to the first process."""
        query = {"container": CONTAINER, "command": command} | dict.fromkeys(("stdin", "stdout", "stderr"), 1)
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/{'exec' if command else 'attach'}"
        url = ws_client.get_websocket_url(f"{self._configuration.host}{path}?{urlencode(query, doseq=True)}")
        with cluster_errors("reach a pod"):
            headers = {own["key"]: own["value"] for own in self._configuration.auth_settings().values()}
            headers["sec-websocket-protocol"] = "v4.channel.k8s.io"
            return Stream(ws_client.create_websocket(self._configuration, url, headers))

    def _last_event(self, job: str) -> str:
        """A Job whose pod is refused, as by a quota, says why only there."""
        with suppress(client.ApiException, IndexError):
            about = f"involvedObject.name={job}"
            events = self._core.list_namespaced_event(self.namespace, field_selector=about, **_SOON)
            return str(events.items[-1].message)
        return "its Job made none"


class Stream:
    """A process's input and output, with a socket's methods. At the end, `status` says how it ended."""

    def __init__(self, connection: websocket.WebSocket) -> None:
        self._websocket = connection
        self._socket: socket.socket = connection.sock  # type: ignore[assignment]
        self.status: dict[str, Any] | None = None

    def settimeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def sendall(self, data: bytes) -> None:
        with _as_socket_errors():
            for start in range(0, len(data), _FRAME_BYTES):
                self._websocket.send_binary(_INPUT + data[start : start + _FRAME_BYTES])

    def recv(self, _: int) -> bytes:
        with _as_socket_errors():
            while (frame := self._websocket.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                channel, data = frame[1][:1], bytes(frame[1][1:])
                if data and channel != _STATUS:
                    return data
                if data:
                    self.status = json.loads(data)
                    break
        return b""

    def shutdown(self, how: int) -> None:
        self._socket.shutdown(how)

    def close(self) -> None:
        self._socket.close()


@contextmanager
def _as_socket_errors() -> Iterator[None]:
    try:
        yield
    except websocket.WebSocketTimeoutException as error:
        raise TimeoutError from error
    except websocket.WebSocketException as error:
        raise ConnectionResetError(str(error)) from error


def _state_of(pod: Any) -> str:
    status = pod.status
    containers = [*(status.init_container_statuses or ()), *(status.container_statuses or ())]
    states = [own.state.waiting or own.state.terminated for own in containers]
    faults = [own for own in (status, *states, *(status.conditions or ())) if own and own.message]
    faults = [own for own in faults if own.reason != "Completed"]
    return f"{faults[0].reason}: {faults[0].message:.300}" if faults else str(status.phase)
