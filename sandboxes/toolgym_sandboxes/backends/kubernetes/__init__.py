"""Sandboxes as pods of a Kubernetes cluster."""

from toolgym.errors import require_extra

require_extra("kubernetes", "the kubernetes sandbox", ["kubernetes"])

from toolgym_sandboxes.backends.kubernetes.backend import KubernetesBackend  # noqa: E402

__all__ = ["KubernetesBackend"]
