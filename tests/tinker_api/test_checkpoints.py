"""Saving, finding, moving and restoring weights, also across a kill."""

import contextlib
import inspect
import json
import re
import sqlite3
import threading
from pathlib import Path

import httpx
import peft
import pytest
import tinker
import torch
from transformers import AutoModelForCausalLM

from serving import learn, logprobs_of, serve
from support import eventually
from toolgym import InputError
from toolgym_tinker.server.store import Store

TOKENS = [*range(30, 45)]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tinker.ExperimentalWarning", "ignore:DEPRECATED"),
]


@pytest.fixture
def rest(service):
    return service.create_rest_client()


def test_state_is_restored_with_or_without_its_optimizer(new_client, service):
    client = new_client()
    learn(client, TOKENS[::-1])
    path = client.save_state("one").result().path
    whole = service.create_training_client_from_state_with_optimizer(path).result()
    bare = service.create_training_client_from_state(path).result()
    assert (logprobs_of(bare, TOKENS) == logprobs_of(client, TOKENS)).all()
    for each in (client, whole, bare):
        learn(each, TOKENS)
    assert (logprobs_of(whole, TOKENS) == logprobs_of(client, TOKENS)).all()
    assert logprobs_of(bare, TOKENS) != pytest.approx(logprobs_of(client, TOKENS), abs=1e-2)

    with pytest.raises(tinker.RequestFailedError, match="exists already"):
        client.save_state("one").result()
    client.save_state("one", overwrite=True).result()
    assert (
        logprobs_of(service.create_training_client_from_state(path).result(), TOKENS)
        == logprobs_of(client, TOKENS)
    ).all()
    with pytest.raises(tinker.RequestFailedError, match="has no optimizer state"):
        service.create_training_client_from_state_with_optimizer(
            client.save_weights_for_sampler("one").result().path
        ).result()


def test_runs_checkpoints_and_sessions_can_be_found_and_deleted(server):
    with server.connect(user_metadata={"who": "finder"}, display_name="Find me") as service:
        rest = service.create_rest_client()
        client = service.create_lora_training_client(
            server.model, 3, train_mlp=False, user_metadata={"a": "b"}
        ).result()
        paths = [
            client.save_state(f"é {n}.x", user_metadata={"mark": "find"}).result().path for n in range(3)
        ]
        for_sampler = client.save_weights_for_sampler("s", ttl_seconds=7200).result().path
        sampler = service.create_sampling_client(for_sampler).result()

        run = rest.get_training_run_by_tinker_path(paths[0]).result()
        assert (run.lora_rank, run.user_metadata, run.last_checkpoint.tinker_path) == (
            3,
            {"a": "b"},
            paths[2],
        )
        assert (run.last_sampler_checkpoint.expires_at - run.last_sampler_checkpoint.time).seconds in (
            7199,
            7200,
        )
        assert rest.list_training_runs(limit=1).result().training_runs == [run]
        listed = rest.list_checkpoints(client.model_id).result().checkpoints
        assert [each.tinker_path for each in listed] == [for_sampler, *paths[::-1]]
        assert rest.list_user_checkpoints(limit=2, offset=1).result().checkpoints == listed[1:3]
        info = rest.get_weights_info_by_tinker_path(for_sampler).result()
        assert (info.base_model, info.train_mlp, info.train_unembed) == (server.model, False, True)

        search = {"user_metadata": {"mark": "find"}, "limit": 2}
        first = rest.search_checkpoints(tinker.types.CheckpointSearchRequest(**search)).result()
        second = rest.search_checkpoints(
            tinker.types.CheckpointSearchRequest(**search, cursor=first.next_cursor)
        ).result()
        assert (first.checkpoints + second.checkpoints, second.next_cursor) == (listed[1:], None)
        (session,) = (
            rest.search_sessions(tinker.types.SessionSearchRequest(display_name="Find me")).result().sessions
        )
        assert (session.checkpoints_count, session.status.type) == (4, "active")
        assert session.session_id in rest.list_sessions().result().sessions
        details = rest.get_session(session.session_id).result()
        assert (details.training_run_ids, details.user_metadata) == ([client.model_id], {"who": "finder"})
        assert rest.get_sampler(details.sampler_ids[0]).result().model_path == for_sampler

        folders = len([*(server.state / "checkpoints").iterdir()])
        rest.delete_checkpoint_from_tinker_path(for_sampler).result()
        assert len([*(server.state / "checkpoints").iterdir()]) == folders - 1
        with pytest.raises(tinker.RequestFailedError, match="weights have been deleted"):
            sampler.compute_logprobs(tinker.ModelInput.from_ints(TOKENS)).result()
        with pytest.raises(tinker.NotFoundError, match="there is no checkpoint"):
            rest.delete_checkpoint_from_tinker_path(for_sampler).result()
        rest.set_checkpoint_ttl_from_tinker_path(paths[0], 1).result()
        assert eventually(lambda: len(rest.list_checkpoints(client.model_id).result().checkpoints) == 2)
        assert eventually(lambda: len([*(server.state / "checkpoints").iterdir()]) == folders - 2)


@pytest.mark.parametrize("name", ["../../x", "/tmp/x", "..", "", "a\\b", "a\n", "a?b", "x" * 201])
def test_a_name_that_is_no_plain_word_is_refused(new_client, name):
    with pytest.raises(tinker.RequestFailedError, match="a checkpoint's name has"):
        new_client().save_state(name).result()


def upload(rest, server, folder, **config):
    started = rest.external_weights_upload_start(server.model, tinker.types.LoraConfig(**config)).result()
    for name, url in started.urls.items():
        url.upload(folder / name)
    return [rest.external_weights_upload_finish(started.upload_id).result().tinker_path for _ in range(2)]


def test_training_starts_from_a_peft_adapter(rest, service, server, tmp_path):
    def save(**settings):
        config = peft.LoraConfig(
            r=4, lora_alpha=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **settings
        )
        module = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(server.model), config)
        module.save_pretrained(tmp_path)
        return module(torch.tensor([TOKENS[:-1]])).logits[0].log_softmax(-1)[range(14), TOKENS[1:]].tolist()

    for settings in ({}, {"use_rslora": True}):
        expected = save(**settings)
        path, again = upload(rest, server, tmp_path, rank=4)
        client = service.create_training_client_from_state(path).result()
        assert (path, logprobs_of(client, TOKENS)) == (again, pytest.approx(expected, abs=1e-4))
        assert learn(client, TOKENS).metrics["grad_norm"] > 0
    for config, message in [
        ({"rank": 8}, "its rank is 4, not 8"),
        ({"rank": 4, "train_mlp": False}, "up_proj, and this one is not"),
    ]:
        with pytest.raises(tinker.BadRequestError, match=message):
            upload(rest, server, tmp_path, **config)
    save()
    (config := tmp_path / "adapter_config.json").write_text(
        json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"})
    )
    with pytest.raises(tinker.BadRequestError, match="changes the base"):
        upload(rest, server, tmp_path, rank=4)
    save(use_dora=True)
    with pytest.raises(tinker.BadRequestError, match="only plain LoRA"):
        upload(rest, server, tmp_path, rank=4)
    (tmp_path / "adapter_config.json").write_text("[")
    with pytest.raises(tinker.BadRequestError, match="Expecting value"):
        upload(rest, server, tmp_path, rank=4)


def test_a_save_that_is_still_queued_outlasts_its_session(server, rest):
    with server.connect() as service, server.http() as http:
        run = service.create_lora_training_client(server.model, 4).result().model_id
        http.post("save_weights", json={"model_id": run, "seq_id": 2, "path": "last"})
        first = {"model_id": run, "seq_id": 1, "adam_params": {}}
        for number in range(3, 200):
            http.post("optim_step", json=first | {"seq_id": number})
        http.post("save_weights", json={"model_id": run, "seq_id": 200, "path": "very last"})
        http.post("optim_step", json=first)
    assert len(rest.list_checkpoints(run).result().checkpoints) == 2


def test_an_export_needs_no_key_until_it_is_deleted(new_client, rest):
    client = new_client()
    path = client.save_weights_external("out").result().path
    urls = rest.get_external_weights_urls(path).result().urls
    assert urls.keys() == {"adapter_config.json", "adapter_model.safetensors"}
    assert httpx.get(urls["adapter_config.json"]).json()["r"] == 4
    assert httpx.put(urls["adapter_config.json"], content=b"{}").status_code == 404
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert httpx.get(urls["adapter_config.json"]).status_code == 404
    with pytest.raises(tinker.RequestFailedError, match="age or SSH public key"):
        client.save_weights_external("secret", age_encryption_recipients=["me"]).result()


def test_what_only_the_hosted_service_has_is_refused_at_once(new_client, rest):
    path = new_client().save_state("mine").result().path
    for ask in (
        rest.get_audit_log,
        rest.get_current_checkpoint_storage_usage,
        lambda: rest.get_billing_usage("2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"),
        lambda: rest.copy_weights(path, "project"),
        lambda: rest.publish_checkpoint_from_tinker_path(path),
        lambda: rest.unpublish_checkpoint_from_tinker_path(path),
        lambda: rest.assign_session_project("session", "project"),
        lambda: rest.export_session_trace("session"),
    ):
        with pytest.raises(tinker.BadRequestError, match="only the hosted service"):
            ask().result()


def test_every_acknowledged_checkpoint_outlives_a_kill(server, tmp_path):
    with serve(server.model, tmp_path) as first:
        client = first.connect().create_lora_training_client(server.model, 4).result()
        learn(client, TOKENS)
        expected = logprobs_of(client, TOKENS)
        with pytest.raises(InputError, match="another server is using"):
            Store(first.state, server.model)
        threading.Timer(0.5, first.process.kill).start()
        acknowledged = []
        with first.http() as http, contextlib.suppress(httpx.HTTPError):
            for number in range(4, 10_000):
                future = http.post(
                    "save_weights", json={"model_id": client.model_id, "seq_id": number, "path": f"n{number}"}
                )
                acknowledged.append(http.post("retrieve_future", json=future.json()).json()["path"])
        client.holder.close()
    with serve(server.model, tmp_path) as second, second.connect() as service:
        listed = service.create_rest_client().list_checkpoints(client.model_id).result().checkpoints
        assert {each.tinker_path for each in listed} >= {*acknowledged} != set()
        assert len([*(second.state / "checkpoints").iterdir()]) == len(listed)
        restored = service.create_training_client_from_state_with_optimizer(listed[0].tinker_path).result()
        assert (logprobs_of(restored, TOKENS) == expected).all()
        with second.http() as http:
            assert "server was restarted" in http.post("get_info", json={"model_id": client.model_id}).text
        restored.save_weights_and_get_sampling_client().result()
        service.close("success").result()
        second.process.terminate()
        assert (second.process.wait(60), (second.state / "scratch").exists()) == (143, False)
    with pytest.raises(InputError, match="holds adapters for"):
        Store(second.state, "another/model")


def test_a_folder_that_is_not_this_formats_state_is_left_alone(tmp_path):
    (tmp_path / "checkpoints/mine").mkdir(parents=True)
    with pytest.raises(InputError, match="neither empty nor a server's state"):
        Store(tmp_path, "m")
    for content, message in [(b"", "checkpoints and an empty database"), (b"x" * 200, "not a database")]:
        (tmp_path / "state.sqlite").write_bytes(content)
        with pytest.raises(InputError, match=message):
            Store(tmp_path, "m")
    (tmp_path / "state.sqlite").unlink()
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="has format 2"):
        Store(tmp_path, "m")
    assert (tmp_path / "checkpoints/mine").is_dir()


def test_the_coverage_table_has_every_public_method_of_the_installed_sdk():
    page = (Path(__file__).parents[2] / "docs/tinker.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+Client)` \|(.*?)\|", page, re.MULTILINE)
    covered = {(client, name) for client, names in rows for name in re.findall(r"`(\w+)`", names)}
    clients = {
        name: each for name, each in inspect.getmembers(tinker, inspect.isclass) if name.endswith("Client")
    }
    public = {
        (client, name.removesuffix("_async"))
        for client, each in clients.items()
        for name, _ in inspect.getmembers(each, callable)
        if not name.startswith("_")
    }
    assert len(clients) >= 5
    assert covered == public
