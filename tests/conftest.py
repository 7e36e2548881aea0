import functools
import gc
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from support import save_tiny_model
from toolgym import InfrastructureError
from toolgym_sandboxes import SandboxPool
from toolgym_tasks.sql.engines.server import binaries

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("TOOLGYM_TEST_DATA")
    if not folder:
        pytest.skip("TOOLGYM_TEST_DATA does not name the folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def index_cache(tmp_path_factory):
    """Search indexes go here, and not into the cache of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLGYM_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """The libraries that the tests import hold millions of objects, which take seconds to walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny random model."""
    return functools.partial(save_tiny_model, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Like `tiny_model`, for the vision-language models in `vision.SEEING`."""
    from vision import save_seeing_model

    return functools.partial(save_seeing_model, tmp_path_factory.mktemp("models"))


@functools.cache
def _sandbox_fault(backend):
    if backend == "docker" and not os.environ.get("TOOLGYM_SANDBOX_IMAGE"):
        return "TOOLGYM_SANDBOX_IMAGE does not name a local image with Python"
    try:
        SandboxPool(backend).close()
    except InfrastructureError as error:
        return str(error)
    return None


def require_sandbox(backend):
    if fault := _sandbox_fault(backend):
        (pytest.fail if os.environ.get("TOOLGYM_REQUIRE_SANDBOXES") else pytest.skip)(fault)
    return backend


@pytest.fixture(scope="session", params=["local", "docker"])
def backend(request):
    """Each confined back end."""
    return require_sandbox(request.param)


@pytest.fixture(scope="session")
def local():
    return require_sandbox("local")


@pytest.fixture(scope="session")
def docker():
    return require_sandbox("docker")


@pytest.fixture(scope="session")
def kubernetes():
    if not os.environ.get("TOOLGYM_KUBERNETES"):  # so that nobody's own cluster is used by accident
        pytest.skip("TOOLGYM_KUBERNETES does not name the settings of a cluster for tests")
    return require_sandbox("kubernetes")


@pytest.fixture
def load_into_cluster(kubernetes, tmp_path):
    """Copies an image from Docker to the cluster, with a command such as `kind load image-archive`."""
    if not (command := os.environ.get("TOOLGYM_TEST_LOAD_IMAGE")):
        pytest.skip("TOOLGYM_TEST_LOAD_IMAGE does not name a command that loads an image's archive")

    def load(image):
        from toolgym_sandboxes.backends.docker import engine

        with (archive := tmp_path / "image.tar").open("wb") as file:
            file.writelines(engine().get_image(image))
        subprocess.run([*shlex.split(command), archive], check=True)

    return load


def require_engine(engine):
    if engine == "postgres" and not binaries():
        (pytest.fail if os.environ.get("TOOLGYM_REQUIRE_POSTGRES") else pytest.skip)(
            "initdb is not installed"
        )
    return engine


@pytest.fixture(scope="session", params=["duckdb", "postgres"])
def sql_engine(request):
    """Each SQL engine but SQLite."""
    return require_engine(request.param)


@pytest.fixture(scope="session")
def postgres():
    return require_engine("postgres")


def pytest_collection_modifyitems(items):
    """The longest start first, so that one process is not left with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_cluster.py")
