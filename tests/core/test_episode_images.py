"""Images during an episode: from tools, turns and games, and on their way to users and judges."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import toolgym
from pictures import plain, png, saved, spelled, url_of
from support import ROWS, call, exact
from toolgym import ChatEnv, InputError, Task, Turn, image_part
from toolgym.chat.images import MAX_IMAGES, read_image
from toolgym.chat.messages import image_mark, image_urls
from toolgym.verifiers import Judge, RankingJudge
from toolgym.verifiers.asking import Asker

SERVER = [sys.executable, str(Path(__file__).parents[1] / "mcp_server.py")]
MOVES = ["left", "down", "right", "up"]


def returning(output, **kwargs):
    def look() -> object:
        """Look."""
        return output

    (env := ChatEnv(ROWS, verifier=exact, tools=[look], **kwargs)).reset()
    return env


def paint(colour: str) -> list[str | Image.Image]:
    """Paint a picture."""
    return ["Here:", plain(colour)]


toolgym.register(
    PAINT := "test/Paint-v0",
    data=[{"question": "Colour?", "image": plain(name), "answer": name} for name in ("red", "blue")],
    verifier=exact,
    tools=[paint],
)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (plain(), "<red>"),
        (image_part(png()), "<red>"),
        (("a", {"b": 1}, plain(), {"type": "text", "text": "c"}, plain("blue")), 'a\n{"b": 1}<red>c<blue>'),
        (np.zeros((1, 1, 3), np.uint8), "[[[0, 0, 0]]]"),
        (["a", "b"], '["a", "b"]'),
        (url_of(), url_of()),
    ],
)
def test_what_a_tool_may_return(output, expected):
    messages, *_, info = returning(output).step(call("look"))
    assert (spelled(messages), info["tool_errors"]) == ([expected], 0)


def test_only_text_is_clipped_and_run_tool_gives_text():
    env = returning(["abcdef", plain(), "gh", plain("blue")], max_tool_output=4)
    assert spelled(env.step(call("look"))[0]) == ["abcd<red><blue>\n[4 more characters were cut]"]
    assert returning(["a", plain()]).run_tool("look") == "a"


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ({"type": "image_url", "image_url": {"url": url_of()[:50]}}, "image"),
        (Image.new("1", (9000, 9000)), "pixels"),
        ([plain()] * (MAX_IMAGES + 1), "at most 256"),
        ({"shot": plain()}, "flat list"),
    ],
    ids=["damaged", "large", "many", "nested"],
)
def test_an_image_that_cannot_be_shown_is_the_calls_error(output, words):
    (message,), _, terminated, _, info = returning(output).step(call("look"))
    assert message["content"].startswith("Error: ")
    assert words in message["content"]
    assert (terminated, info["tool_errors"]) == (False, 1)


def test_the_call_that_passes_the_episodes_limit_fails_and_the_episode_goes_on():
    env = returning([plain()] * 100)
    messages, *_, info = env.step(call("look") * 3)
    assert (len(image_urls(messages)), info["tool_errors"]) == (200, 1)
    assert env.step(env.solution())[1] == 1


def test_a_return_annotation_says_that_the_task_shows_images():
    assert ChatEnv(ROWS, verifier=exact, tools=[paint]).shows_images
    assert not returning("").shows_images
    (env := ChatEnv(ROWS, verifier=exact, tools=[paint], images=False)).reset()
    assert not env.shows_images
    assert env.step(call("paint", colour="red"))[0][0]["content"] == "Here:[image content is not shown]"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (plain(), "<red>"),
        ((plain(), "?"), "<red>?"),
        (["A", image_part(png())], "A<red>"),
        (["a", "b"], "ab"),
    ],
)
def test_begin_and_respond_may_show_images(shown, expected):
    class Showing(ChatEnv):
        def begin(self, task):
            return shown

        def respond(self, response):
            return Turn(shown)

    env = Showing(ROWS, system_prompt="S")
    assert spelled(env.reset()[0]) == ["S", expected]
    assert spelled(seen := env.step("")[0]) == [expected]
    assert seen in env.observation_space


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync", "async"])
def test_vector_envs_carry_images(mode):
    options = {"shared_memory": False} if mode == "async" else {}
    with closing(gym.make_vec(PAINT, 2, vectorization_mode=mode, vector_kwargs=options)) as envs:
        assert [*map(spelled, envs.reset(seed=0)[0])] == [["<red>Colour?"], ["<blue>Colour?"]]
        results = envs.step([call("paint", colour=name) for name in ("green", "white")])[0]
        assert [*map(spelled, results)] == [["Here:<green>"], ["Here:<white>"]]


@pytest.mark.parametrize("embedded", [False, True])
def test_an_mcp_servers_images_are_passed_on(embedded):
    def result(data, **options):
        (env := ChatEnv(ROWS, verifier=exact, tools=toolgym.mcp_tools(SERVER, **options))).reset()
        return spelled(env.step(call("photo", data=data, embedded=embedded))[0])[0]

    data, kind = url_of().partition(",")[2], "resource" if embedded else "image"
    assert result(data) == "Before<red>after"
    assert result(data[:40]).startswith("Error: ")
    assert result(data, images=False) == f"Before\n[{kind} content is not shown]\nafter"


def test_a_game_shows_its_frames():
    pytest.importorskip("pygame")
    kwargs = {"is_slippery": False}
    with closing(
        toolgym.wrap_env("FrozenLake-v1", MOVES, frames=True, rules="Go.", env_kwargs=kwargs)
    ) as env:
        first, second = env.reset(seed=0)[0], env.step("down")[0]
        assert env.shows_images
    assert spelled(first) == ["Go.\n<other>Reply with one of: left, down, right, up."]
    with closing(gym.make("FrozenLake-v1", render_mode="rgb_array", **kwargs)) as lake:
        lake.reset(seed=0)
        lake.step(1)
        assert np.array_equal(read_image(*image_urls(second)).pixels(), lake.render())


def test_frames_come_with_a_description_and_need_their_render_mode():
    pytest.importorskip("pygame")
    with closing(toolgym.wrap_env("CartPole-v1", ["l", "r"], frames=True, describe=lambda _: "Pole.")) as env:
        assert spelled(env.reset(seed=0)[0]) == ["<white>Pole.\nReply with one of: l, r."]
    with pytest.raises(InputError, match="rgb_array"):
        toolgym.wrap_env(gym.make("FrozenLake-v1"), MOVES, frames=True)
    with pytest.raises(InputError, match="under 256"):
        toolgym.wrap_env("FrozenLake-v1", MOVES, frames=True, max_turns=300)


def test_a_simulated_user_sees_the_images_that_it_sent():
    heard = []
    env = toolgym.SimulatedUser(gym.make(PAINT), lambda messages, task: heard.extend(messages))
    env.reset(seed=0)
    env.step("red")
    assert spelled(heard) == ["<red>Colour?", "red"]


@pytest.fixture
def requests(monkeypatch):
    asked = []

    async def scores(self, messages, count):
        asked.append(messages[-1])
        return [1.0] * (count or 1), ""

    monkeypatch.setattr(Asker, "scores", scores)
    return asked


@pytest.mark.parametrize("images", [True, False])
def test_a_judge_sees_each_image_once_beside_its_mark(images, requests):
    red, blue = (image_part(png(name)) for name in ("red", "blue"))
    asked = {"role": "user", "content": [red]}
    attempts = [
        [asked, {"role": "assistant", "content": words}, {"role": "tool", "content": [blue, red]}]
        for words in "ab"
    ]
    asyncio.run(Judge("http://127.0.0.1:9", "m", images=images)("a", Task({}), attempts[0]))
    asyncio.run(RankingJudge("http://127.0.0.1:9", "m", images=images)(attempts, Task({})))
    labels = f"{image_mark(url_of())} is:<red>\n{image_mark(url_of('blue'))} is:<blue>\n##"
    for request in requests:
        assert spelled([request])[0].startswith(labels if images else "##")
        assert isinstance(request["content"], list if images else str)


def test_measuring_a_judge_shows_it_a_rows_file(requests, tmp_path):
    (tmp_path / "a.bmp").write_bytes(saved(plain(), "BMP"))
    (tmp_path / "rows.csv").write_text("question,image,response,correct\nQ,a.bmp,red,true\n")
    toolgym.verifiers.measure(Judge("http://127.0.0.1:9", "m"), tmp_path / "rows.csv")
    assert "<red>" in spelled(requests)[0]
