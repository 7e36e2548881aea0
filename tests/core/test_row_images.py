"""The ways in which a row holds images, and the text rows that only seem to."""

import io
import json
import pickle
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import toolgym
from pictures import plain, png, saved, spelled, url_of
from support import call, exact
from toolgym import ChatEnv, Task
from toolgym.chat.images import read_image
from toolgym.chat.messages import image_urls
from toolgym.data.arrow_rows import StoredFile
from toolgym.data.images import images_key, with_row_images
from toolgym.errors import BadRowError

ASKED = {"question": "Colour?", "answer": "1"}
PLACE = {"type": "image"}


def opening(data, index=0, **kwargs):
    return ChatEnv(data, verifier=exact, **kwargs).reset(options={"index": index})[0]


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture
def write(tmp_path):
    """Writes rows beside red.png and blue.png, in a folder that is not the working one."""
    for colour in ("red", "blue"):
        (tmp_path / f"{colour}.png").write_bytes(png(colour))

    def written(*rows):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(ASKED | row) for row in rows))
        return path

    return written


@pytest.mark.parametrize(
    "cell",
    [
        png(),
        url_of(),
        url_of().partition(",")[2],
        io.BytesIO(png()),
        plain(),
        np.asarray(plain()),
        {"bytes": png(), "path": None},
        toolgym.image_part(png()),
    ],
    ids=["bytes", "data URL", "base64", "open file", "PIL", "array", "data set's", "part"],
)
def test_an_image_comes_before_the_question(cell):
    assert spelled(opening([ASKED | {"image": cell}])) == ["<red>Colour?"]
    assert spelled(opening([ASKED | {"Images": [cell, png("blue")]}])) == ["<red><blue>Colour?"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "red.png"}, "<red>Colour?"),
        ({"images": '["red.png", "blue.png"]'}, "<red><blue>Colour?"),
        ({"image": "red.png", "images": ["red.png", "blue.png"]}, "<red><blue>Colour?"),
        ({"image": "red.png", "images": ["blue.png"]}, "<red><blue>Colour?"),
        ({"image": "python:3.12", "images": ["blue.png"]}, "<blue>Colour?"),
        (
            {"question": "Is <image> like <image>?", "images": ["red.png", "blue.png"]},
            "Is <red> like <blue>?",
        ),
        ({"prompt": [user(text("A"), PLACE, text("B"))], "image": "red.png"}, "A<red>B"),
        ({"prompt": [user(text("A"), PLACE | {"image": "blue.png"})]}, "A<blue>"),
        (
            {"prompt": [user({"type": "image_url", "image_url": {"url": url_of()}})], "image": "red.png"},
            "<red>",
        ),
    ],
)
def test_a_files_rows_place_their_images(row, expected, write):
    assert spelled(opening(write(row))) == [expected]


def test_columns_name_the_images_and_others_are_warned_of(caplog):
    rows = [ASKED | {"photo": plain()}]
    assert spelled(opening(rows, columns={"image": "photo"})) == ["<red>Colour?"]
    assert not caplog.text
    assert spelled(opening(rows)) == ["Colour?"]
    assert "columns={images: photo}" in caplog.text


@pytest.mark.parametrize("task", ["Math", "Calculator"])
def test_a_built_in_task_shows_a_rows_image_with_its_own_question(task, write):
    messages, _ = gym.make(f"toolgym/{task}-v0", data=write({"image": "red.png"})).reset()
    assert len(image_urls(messages)) == 1
    assert spelled(messages)[-1].startswith("<red>Colour? ")


@pytest.mark.parametrize(
    "cell",
    [None, "", [], 7, "python:3.12", "x" * 999, "a\0b", "~nobody-here/a", "http://127.0.0.1:9/a", "gone.png"],
)
def test_a_text_task_keeps_its_image_column(cell, write, caplog):
    assert opening(write({"image": cell})) == [{"role": "user", "content": "Colour?"}]
    assert ("shown no images" in caplog.text) == (cell in ("http://127.0.0.1:9/a", "gone.png"))


def test_a_text_row_may_mention_an_image_tag(write):
    assert spelled(opening(write({"question": "Fix <image>", "image": "python:3"}))) == ["Fix <image>"]


def test_images_false_makes_a_text_task(write):
    path = write({"image": "red.png"}, {"prompt": [user(PLACE, text("Q"))], "image": "gone.png"})
    assert opening(path, images=False) == [{"role": "user", "content": "Colour?"}]
    assert spelled(opening(path, 1, images=False)) == ["[image content is not shown]Q"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "gone.png"}, "no image file"),
        ({"image": "gone"}, "no image file"),
        ({"image": "rows.jsonl"}, "damaged"),
        ({"image": url_of()[:60]}, "damaged|cannot be decoded"),
        ({"question": "<image><image>", "image": "red.png"}, "2 of <image>, but the row has 1"),
        ({"question": "<image>", "image": None}, "has no image"),
        ({"prompt": [user(PLACE)]}, "the row has 0"),
        ({"images": ["red.png"] * 257}, "at most 256"),
    ],
)
def test_a_bad_image_costs_its_row(row, words, write):
    env = ChatEnv(write(row, {"image": "red.png"}), verifier=exact)
    with pytest.raises(BadRowError, match=f"line 1: .*({words})"):
        env.reset()
    assert spelled(env.reset()[0]) == ["<red>Colour?"]


def test_no_url_is_fetched_and_no_path_that_a_tool_returns_is_opened(write, tmp_path):
    requests = []

    class Counting(BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self)

    def echo(value: str) -> list:
        """Echo."""
        return [value, {"type": "image_url", "image_url": {"url": value}}]

    with HTTPServer(("127.0.0.1", 0), Counting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        for row, kwargs in (
            ({"image": url}, {"columns": {"image": "image"}}),
            ({"image": url, "question": "<image>"}, {}),
            ({"prompt": [user({"type": "image_url", "image_url": {"url": url}})]}, {}),
        ):
            with pytest.raises(BadRowError, match="fetches no URL"):
                opening(write(row), **kwargs)
        (env := ChatEnv([ASKED], verifier=exact, tools=[echo])).reset()
        for value in (url, str(tmp_path / "red.png")):
            assert json.loads(env.step(call("echo", value=value))[0][0]["content"]) == echo(value)
        server.shutdown()
    assert not requests


def test_a_path_in_a_message_that_is_not_the_rows_is_not_opened(write, tmp_path):
    class Relaying(ChatEnv):
        def begin(self, task):
            return [user(PLACE | {"image": str(tmp_path / "blue.png")})]

    with pytest.raises(BadRowError, match="must be a data URL"):
        Relaying(write({"image": "red.png"}), verifier=exact).reset()


def test_begin_may_show_the_rows_image_its_own_way():
    class Cropping(ChatEnv):
        def begin(self, task):
            return ["Part: ", task["image"].crop((0, 0, 2, 2))]

    assert spelled(Cropping([ASKED | {"image": plain()}], verifier=exact).reset()[0]) == ["Part: <red>"]


def test_parquet_pads_parts_and_keeps_files_unread_until_they_are_shown(tmp_path, monkeypatch):
    photo = saved(plain("white"), "JPEG")
    prompt = [
        {"role": "system", "content": [text("Be "), text("brief.")]},
        user(PLACE, text("Colour?")),
    ]
    rows = [{"prompt": prompt, "answer": "1", "images": [{"bytes": photo, "path": "a.jpg"}]}] * 20
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(StoredFile, "__getitem__", lambda *_: pytest.fail("an image was read"))
        env = ChatEnv(path, verifier=exact)
    for each in (env, pickle.loads(pickle.dumps(env))):
        messages, _ = each.reset()
        assert spelled(messages) == ["Be brief.", "<white>Colour?"]
        assert read_image(*image_urls(messages)).data() == photo


def test_a_data_sets_image_column_in_memory_and_on_disk(tmp_path):
    import datasets

    photo = saved(plain("white"), "JPEG")
    (tmp_path / "blue.png").write_bytes(png("blue"))
    cells = [{"bytes": photo, "path": None}, {"bytes": None, "path": str(tmp_path / "blue.png")}, None]
    data = datasets.Dataset.from_list([ASKED | {"image": cell} for cell in cells])
    data = data.cast_column("image", datasets.Image())
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data, test=data.select([1])).save_to_disk(tmp_path / "both")
    for source in (data, tmp_path / "one", tmp_path / "both"):
        shown = [spelled(opening(source, index))[0] for index in range(3)]
        assert shown == ["<white>Colour?", "<blue>Colour?", "Colour?"]
        assert read_image(*image_urls(opening(source))).data() == photo
    assert spelled(opening(tmp_path / "both", split="test")) == ["<blue>Colour?"]


def test_a_conversations_images_go_to_its_first_question():
    answer = {"role": "assistant", "content": [text("<image> is "), text("red")]}
    messages = with_row_images([user(text("Q")), answer, user(text("Sure?")), answer], Task({"image": png()}))
    assert spelled(messages) == ["<red>Q", "<image> is red", "Sure?", "<image> is red"]
    assert messages[1]["content"] == "<image> is red"


def test_rows_are_told_apart_by_their_images():
    rows = [{"image": each} for each in (png(), png("blue"), plain(), plain("blue"), "a.png", "b.png")]
    rows += [{"prompt": [user(toolgym.image_part(png(colour)))]} for colour in ("red", "blue")]
    assert len({images_key(Task(row)) for row in rows}) == len(rows)
    assert not images_key(Task({"image": "python:3", "prompt": [user(text("a.png"))]}))


def test_the_audit_finds_a_repeated_image_and_not_a_repeated_question(write, tmp_path):
    toolgym.register(task := "test/Colours-v0", verifier=exact)
    for shade in range(12):
        plain((shade, 0, 0)).save(tmp_path / f"{shade}.png")
    rows = [
        {"image": f"{shade}.png", "answer": str(shade % 4), "split": "train" if shade < 8 else "test"}
        for shade in range(12)
    ]
    report = toolgym.audit(task, data=write(*rows, rows[0] | {"image": "gone.png"}))
    assert not report.findings
    assert any("missing or damaged" in note and "index 12" in note for note in report.notes)
    plain((1, 0, 0)).save(tmp_path / "copy.png")
    copies = [rows[1] | {"image": "copy.png", "split": split} for split in ("train", "test")]
    report = toolgym.audit(task, data=write(*rows, *copies))
    assert {finding.kind for finding in report.findings} == {"duplicate_rows", "split_overlap"}


@pytest.mark.anyio
async def test_a_slot_goes_on_past_a_first_row_whose_image_is_damaged(write):
    toolgym.register(task := "test/Damaged-v0", verifier=exact)
    path = write({"image": "rows.jsonl"}, {"image": "red.png"})
    with closing(gym.make_vec(task, 1, data=path)) as envs:
        with pytest.raises(BadRowError):
            await envs.reset_slot(0, seed=0, options={"index": 0})
        messages, _ = await envs.reset_slot(0, seed=0, options={"index": 1})
        assert spelled(messages) == ["<red>Colour?"]
        assert (await envs.step_slot(0, "1"))[1] == 1


def test_paths_in_another_column_are_warned_of_and_a_named_column_is_never_passed_over(write, caplog):
    path = write({"image_path": "red.png", "id": "0001"})
    assert spelled(opening(path)) == ["Colour?"]
    assert "columns={images: image_path}" in caplog.text
    with pytest.raises(BadRowError, match=r"no image file .*0001"):
        opening(path, columns={"images": "id"})


def test_paths_that_are_all_wrong_are_shown_as_they_were_resolved(write, tmp_path, caplog):
    opening(write({"image": "img/gone.png"}))
    assert f"there is no file {tmp_path}/img/gone.png" in caplog.text


def test_a_tool_may_return_a_files_bytes():
    def snap() -> bytes:
        """Take a photo."""
        return png()

    (env := ChatEnv([ASKED], verifier=exact, tools=[snap])).reset()
    assert spelled(env.step(call("snap"))[0]) == ["<red>"]


def test_an_image_of_floats_is_refused_and_not_turned_black():
    with pytest.raises(BadRowError, match="32-bit"):
        toolgym.image_part(saved(plain().convert("F"), "TIFF"))
