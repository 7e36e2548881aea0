"""The viewer while files grow, break and go, and what its server gives out."""

import gzip
import json
import random
import re
import shutil

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from tokenizers import SentencePieceBPETokenizer, Tokenizer, decoders

from browsing import curves, entry, viewing
from toolgym import InputError
from toolgym_cli.viewer import parts
from toolgym_cli.viewer.page import write_page
from toolgym_cli.viewer.runs import Runs
from toolgym_cli.viewer.tokens import Vocabulary
from viewed_runs import MARKUP, TOKENIZER, add_step, episode, make_run


def test_an_update_moves_no_row_and_takes_no_focus_or_selection(page, tmp_path):
    folder = make_run(tmp_path / "b", steps=2)
    with viewing(tmp_path) as address:
        page.goto(address)
        expect(status := page.get_by_role("status")).to_have_text("25 found.")
        (row := page.locator("#rows tr").filter(has_text="answer 1-1-1")).focus()
        row.get_by_text("answer 1-1-1").select_text()
        place = row.bounding_box()["y"]
        add_step(folder, 3)
        folder.log({"step": 4, "kl": 1, "clip_fraction": 0, "cut_off": 0})
        folder.add_warning({"step": 3, "kind": "tied", "task": "", "text": "new", "examples": []})
        make_run(tmp_path / "a")
        expect(newer := page.get_by_role("button", name="Show newer episodes")).to_be_visible()
        expect(entry(page, "a")).to_contain_text("step 6")
        expect(row).to_be_focused()
        assert (row.bounding_box()["y"], page.evaluate("String(getSelection())")) == (
            pytest.approx(place, abs=1),
            "answer 1-1-1",
        )
        newer.click()
        expect(status).to_have_text("37 found.")

        (box := page.get_by_role("checkbox", name="b", exact=True)).focus()
        entry(page, "b").get_by_text("Evaluation 0.5").select_text()
        add_step(folder, 5)
        expect(entry(page, "b")).to_contain_text("step 5")
        assert page.evaluate("String(getSelection())") == "Evaluation 0.5 before training."
        box.focus()
        add_step(folder, 6)
        expect(entry(page, "b")).to_contain_text("step 6")
        expect(box).to_be_focused()


def test_a_run_keeps_its_episodes_through_a_restart_and_goes_when_deleted(page, tmp_path):
    make_run(tmp_path / "b", steps=1)
    with viewing(tmp_path) as address:
        page.goto(f"{address}#run=b")
        expect(status := page.get_by_role("status")).to_have_text("13 found.")
    expect(page.get_by_role("alert")).to_contain_text("has stopped")
    make_run(tmp_path / "a", steps=2)
    with viewing(tmp_path, "--port", httpx.URL(address).port):
        expect(entry(page, "a")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(status).to_have_text("13 found.")
        shutil.rmtree(tmp_path / "b")
        expect(status).to_have_text("There is no run b any more.")
        expect(page.locator("#runs > li")).to_have_count(1)
        page.locator("[name=run]").select_option("a")
        expect(status).to_have_text("25 found.")
        assert "Error" not in page.locator("main").inner_text()


def test_a_damaged_line_costs_only_itself(page, tmp_path):
    folder = make_run(tmp_path / "runs/run", steps=3)
    for file, damage in ((folder.metrics_file, b"{]"), (folder.episodes("step", 1), b'\xff{"form')):
        first, _, *rest = file.read_bytes().splitlines(True)
        file.write_bytes(b"".join([first, damage, b"\n", *rest, b'{"step": 4, "rew']))
    (file := folder.episodes("step", 2)).write_text(
        file.read_text().replace('"content": "seen 3"', '"content": [1]', 1)
    )
    for file in (folder.episodes("eval", 0), folder.tokenizer):
        file.write_bytes(file.read_bytes()[:-50])
    (tmp_path / "runs/other").mkdir()
    (tmp_path / "runs/other/config.yaml").write_text("mine: 1")
    write_page(Runs([tmp_path / "runs"]), tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri() + "#run=run&last=1")
    expect(page.locator("#warnings .warning")).to_contain_text(["is not a run's", "metrics.jsonl, line 2"])
    assert curves(page, "Reward") == {"run": [0.1, 0.3]}
    expect(page.get_by_role("status")).to_have_text("11 found.")
    expect(page.locator("#left-out")).to_contain_text(re.compile("step-000001.jsonl, line 2.*and 2 more"))
    page.get_by_text("answer 1-0-2").click()
    expect(page.locator("#rewards button")).to_have_count(2)
    expect(page.get_by_role("dialog")).to_contain_text("Tokens are left out")


@pytest.mark.parametrize("seed", range(20))
def test_a_files_parts_hold_each_line_once_under_its_number(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(parts, "PART_BYTES", rng.choice([1, 7, 50, 51, 52, 400]))
    lines = [
        rng.choice(["", json.dumps({"format": 1, "index": n, "reason": "x" * rng.randrange(30)})])
        for n in range(40)
    ]
    (path := tmp_path / "a.jsonl").write_bytes(
        (rng.choice(["", "\ufeff"]) * bool(lines[0]) + rng.choice(["\n", "\r\n"]).join(lines)).encode()
    )
    read = [parts.read_part(path, number) for number in range(parts.count_parts(path, parts.stamp_of(path)))]
    found = [(line, own.index) for part in read for line, own in part.episodes.items()]
    assert (found, [part.faults for part in read if part.faults]) == (
        [(n, n) for n in range(40) if lines[n]],
        [],
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_search_passes_over_no_part_that_holds_its_text(tmp_path, seed):
    rng, own = random.Random(seed), episode(2, 0, 0)
    function = {"name": "run", "arguments": json.dumps({"code": "Été 漢字🙂\nnext\t1e3"})}
    own.messages += [
        {"role": "assistant", "content": "ΟΔΟΣ İs Straße", "tool_calls": [{"function": function}]}
    ]
    own.branches[0].tokens += TOKENIZER.encode("only in\nTOKENS\n\n\n 字\ufeff\nacross\nlines\n")
    own.reason = rng.choice(["", own.reason])
    make_run(tmp_path, steps=0).save_episodes("step", 1, [own])
    found, key = Runs([tmp_path]), f"rows/step-000001/0/{tmp_path.name}"
    whole = found.read(key)
    for text in (*whole["episodes"][0]["texts"], *whole["starts"][0]):
        for start in range(len(text)):
            piece = text[start : start + rng.randint(1, 30)]
            assert found.read(key, piece) == whole, piece
    for typed in ("tokens 字 Across lines", "οδος", "éTÉ"):
        assert found.read(key, typed) == whole, typed
    for absent in ("seen zebra", "猫", "tokens in only"):
        assert found.read(key, absent)["lacks"] == absent


def _sentencepiece():
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator(["a cat and a dog, and ann"] * 9, show_progress=False)
    model = json.loads(trained.to_str())
    vocabulary = model["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    model["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(model))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer", [TOKENIZER.backend_tokenizer, _sentencepiece()], ids=["bytes", "sentencepiece"]
)
@given(st.lists(st.sampled_from(["a", " cat", " ", "\n", "é", "漢字", "🙂", "<|im_end|>"]), max_size=30))
def test_the_tokens_pieces_spell_what_the_tokenizer_decodes(tokenizer, words):
    ids = tokenizer.encode("".join(["a", *words]), add_special_tokens=False).ids
    pieces = (vocabulary := Vocabulary(tokenizer)).pieces(ids)
    assert len(pieces) == len(ids)
    assert (
        "".join(pieces).lstrip()
        == vocabulary.text(ids).lstrip()
        == tokenizer.decode(ids, skip_special_tokens=False)
    )


def test_the_server_is_on_loopback_and_serves_only_its_runs(runs):
    with viewing(runs) as address, httpx.Client(base_url=address, trust_env=False) as client:
        (server,) = (
            each
            for each in psutil.Process().children()
            if "view" in each.cmdline()[3:4] and _serves(each, address)
        )
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        assert client.get("data?key=runs", headers={"Host": "example.test"}).status_code == 403
        assert client.get("second/config.yaml").status_code == 404
        keys = ["episodes/../0/second", "rows/step-000001/0/..", "rows/eval-0.../0/second", "config.yaml"]
        assert [[*each] for each in client.get("data", params={"key": keys}).json()] == [["fault"]] * 4


def _serves(process, address):
    return any(f":{each.laddr.port}/" in address for each in process.net_connections())


def test_the_file_holds_plain_json_with_no_angle_bracket(runs, tmp_path):
    for _ in range(2):
        write_page(Runs([runs / "second"]), file := tmp_path / "page.html")
    blocks = dict(
        re.findall(
            r'<script type="application/json" id="data/(.*?)">(.*)</script>\n', file.read_text("utf-8")
        )
    )
    assert (len(blocks), "<" in "".join(blocks.values())) == (9, False)
    assert (
        json.loads(blocks["episodes/step-000002/0/second"])["episodes"][0]["reason"] == f"because 0 {MARKUP}"
    )


@pytest.mark.parametrize(("name", "pack"), [("saved.jsonl", bytes), ("saved.jsonl.gz", gzip.compress)])
def test_a_lone_file_of_episodes_has_a_score(runs, tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack((runs / "second/episodes/step-000001.jsonl").read_bytes()))
    found = Runs([tmp_path / name])
    assert (
        found.read(f"outcome/{name}")["scores"]["mean"],
        len(found.read(f"rows/saved/0/{name}")["episodes"]),
    ) == (0.5, 12)


def test_bad_input_is_refused_and_nothing_is_lost(runs, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        write_page(Runs([runs]), notes)
    assert notes.read_text() == "mine"
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "a"}\n')
    for path, cause in [
        (rows, "line 1: it has no field 'format'"),
        (tmp_path / "no", "no run folder"),
        (notes, "must end in"),
    ]:
        with pytest.raises(InputError, match=cause):
            Runs([path])
    make_run(tmp_path / "later").config.write_text("{format: 2, versions: {}}")
    with pytest.raises(InputError, match="has format 2"):
        Runs([tmp_path / "later"])
