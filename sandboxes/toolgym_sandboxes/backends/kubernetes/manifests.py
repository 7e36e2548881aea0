"""The user's settings, and what is asked of the cluster."""

import itertools
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from toolgym.errors import InputError, describe
from toolgym_sandboxes.interface import Spec

VARIABLE = "TOOLGYM_KUBERNETES"
LABEL, NAME_LABEL, NETWORK_LABEL = "toolgym.sandbox", "toolgym.name", "toolgym.network"
CONTAINER = "sandbox"
POLICY: dict[str, Any] = {
    "metadata": {"name": "toolgym-deny-all"},
    "spec": {"podSelector": {"matchLabels": {NETWORK_LABEL: "none"}}, "policyTypes": ["Ingress", "Egress"]},
}
_ROOTS_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SYS_CHROOT")
_SAY_USER = (
    "while read -r name id _; do case $name in Uid:) printf %s $id;; Gid:) printf :%s $id;; esac; "
    "done </proc/self/status >/dev/termination-log"
)
_LOGS_MB = 128  # the node keeps a container's output, and counts it as its storage
_USERS = range(20_000, 65_000)
_next_user = itertools.count(random.SystemRandom().randrange(len(_USERS)))


class Settings(pydantic.BaseModel, extra="forbid", frozen=True):
    """The YAML file that `TOOLGYM_KUBERNETES` names. `docs/kubernetes.md` explains each key."""

    namespace: str | None = None
    cpus: pydantic.PositiveFloat = 1.0
    start_seconds: pydantic.PositiveInt = 300
    deadline_seconds: pydantic.PositiveInt = 7200
    pod: Mapping[str, Any] = {}

    @classmethod
    def load(cls) -> "Settings":
        if not (path := os.environ.get(VARIABLE)):
            return cls()
        try:
            return cls.model_validate(YAML(typ="safe").load(Path(path).expanduser()) or {})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            keys = ", ".join(cls.model_fields)
            place = ".".join(map(str, first["loc"])) or "the file"
            raise InputError(f"{path}: {place}: {first['msg']}; its keys are {keys}") from None
        except (OSError, YAMLError) as error:
            raise InputError(f"cannot read {path}, which {VARIABLE} names: {describe(error)}") from None


def job(name: str, spec: Spec, settings: Settings) -> dict[str, Any]:
    """A Job, since the cluster deletes a finished one. Its deadline is short until somebody attaches."""
    labels = {LABEL: str(os.getpid()), NAME_LABEL: name, NETWORK_LABEL: "open" if spec.network else "none"}
    pod = _pod(spec, settings.cpus)
    if clash := sorted(pod.keys() & settings.pod.keys()):
        raise InputError(f"{VARIABLE}: `pod` cannot set {clash[0]}, which the sandbox sets itself")
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": settings.start_seconds + 10,
            "ttlSecondsAfterFinished": 5,
            "template": {"metadata": {"labels": labels}, "spec": {**settings.pod, **pod}},
        },
    }


def _pod(spec: Spec, cpus: float) -> dict[str, Any]:
    storage = _LOGS_MB + spec.disk_mb * spec.writable
    amounts = {"memory": f"{spec.memory_mb}Mi", "ephemeral-storage": f"{storage}Mi"}
    amounts["cpu"] = f"{max(round((spec.cpus or cpus) * 1000), 1)}m"
    folders = {"/dev/shm": spec.shared_memory_mb} | ({} if spec.writable else {"/tmp": spec.disk_mb})
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    common = {
        "image": spec.image,
        "imagePullPolicy": "IfNotPresent",
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": security,
    }
    container = common | {
        "name": CONTAINER,
        "command": _literal(spec.command),
        "env": [{"name": name, "value": _literal([text])[0]} for name, text in spec.environment.items()],
        "workingDir": spec.workdir or "",
        "stdin": True,
        "stdinOnce": True,  # the first process ends when the one connection to it does
        "volumeMounts": [{"name": Path(path).name, "mountPath": path} for path in folders],
        "terminationMessagePath": "/root/.termination-log",  # anyone who can reach it can write it
        "securityContext": security | (_as_root() if spec.writable else _unprivileged()),
    }
    # A pod does not say who its image's user is, so a first container does.
    first = common | {"name": "user", "command": _literal(["sh", "-c", _SAY_USER])}
    return {
        "containers": [container],
        "initContainers": [first] * spec.writable,
        "volumes": [
            {"name": Path(path).name, "emptyDir": {"medium": "Memory", "sizeLimit": f"{size}Mi"}}
            for path, size in folders.items()
        ],
        "hostname": "sandbox",
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        **dict.fromkeys(("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"), False),
    }


def _as_root() -> dict[str, Any]:
    return {"runAsUser": 0, "runAsGroup": 0, "capabilities": {"drop": ["ALL"], "add": [*_ROOTS_CAPABILITIES]}}


def _unprivileged() -> dict[str, Any]:
    """Each pod has a user of its own, since a node counts a user's processes over all its pods."""
    user = _USERS[next(_next_user) % len(_USERS)]
    return {"runAsUser": user, "runAsGroup": user, "runAsNonRoot": True, "readOnlyRootFilesystem": True}


def _literal(texts: Sequence[str]) -> list[str]:
    """Kubernetes would expand `$(NAME)`."""
    return [text.replace("$", "$$") for text in texts]
