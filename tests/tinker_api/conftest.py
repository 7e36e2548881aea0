import pytest

from serving import serve


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """Its model has tied embeddings."""
    with serve(
        tiny_model("qwen2"), tmp_path_factory.mktemp("server"), "backend.kwargs.device=cpu"
    ) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(autouse=True)
def no_way_to_the_hosted_service(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def service(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def new_client(server, service):
    return lambda **kwargs: service.create_lora_training_client(
        server.model, **{"rank": 4, "seed": 0, **kwargs}
    ).result()
