"""The Docker backend."""

from toolgym_sandboxes.backends.docker.backend import Demultiplexer, DockerBackend
from toolgym_sandboxes.backends.docker.client import LABEL, engine

__all__ = ["LABEL", "Demultiplexer", "DockerBackend", "engine"]
