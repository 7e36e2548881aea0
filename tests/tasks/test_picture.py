"""Picture-v0's answers are what its pixels show."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from PIL import ImageDraw

from pictures import spelled
from support import call
from toolgym import Task
from toolgym.chat.images import read_image
from toolgym.chat.messages import image_urls
from toolgym_tasks.picture.drawing import COLOURS
from toolgym_tasks.picture.env import verify_number

THREE = Task({"question": "How many red circles are there?", "answer": "3"})


def make(**kwargs):
    return gym.make("toolgym/Picture-v0", **kwargs).unwrapped


def picture_of(messages):
    return read_image(*image_urls(messages)).pixels()


def shapes_in(picture, colour):
    """Tell each patch of a colour by the share of its box that it fills."""
    picture = picture.copy()
    while (left := np.argwhere((np.asarray(picture) == COLOURS[colour]).all(-1))).size:
        ImageDraw.floodfill(picture, tuple(map(int, left[0][::-1])), (1, 2, 3))
        patch = np.argwhere((np.asarray(picture) == (1, 2, 3)).all(-1))
        picture.paste("white", (*patch.min(0)[::-1], *patch.max(0)[::-1] + 1))
        share = len(patch) / np.prod(np.ptp(patch, axis=0) + 1)
        yield "square" if share > 0.9 else "circle" if share > 0.65 else "triangle"


@pytest.mark.parametrize("level", [1, 2])
def test_a_count_is_that_of_the_pixels(level):
    env = make(level=level)
    for seed in range(6):
        picture = picture_of(env.reset(seed=seed)[0])
        colour, kind = env.task["question"].split()[2:4]
        assert [*shapes_in(picture, colour)].count(kind[:-1]) == int(env.solution())


def test_level_1_gives_no_hint_but_the_picture():
    env = make(level=1)
    tasks = [env.task_at(index) for index in range(1000)]
    counts = Counter(task["answer"] for task in tasks)
    assert sorted(counts) == [*"12345"]
    assert min(counts.values()) > 160
    assert len({task["question"] for task in tasks}) == 1
    messages, info = env.reset(seed=0)
    assert (len(messages), info["tools"], picture_of(messages).size) == (1, [], (512, 512))
    assert make(level=1).reset(seed=0)[0] == messages


def test_the_splits_share_no_scene():
    train, test = (
        {make_env.task_at(i)["scene"] for i in range(500)} for make_env in (make(), make(split="test"))
    )
    assert not train & test


def test_blank_changes_only_the_picture():
    envs = make(level=4), make(level=4, blank=True)
    shown = [env.reset(seed=3)[0] for env in envs]
    assert envs[0].task == envs[1].task
    zoomed = envs[1].step(call("zoom", left=0, top=0, right=512, bottom=512))[0]
    assert [np.asarray(picture_of(each)).min() == 255 for each in (*shown, zoomed)] == [False, True, True]


def test_zoom_shows_small_print_sharply():
    env = make(level=4)
    small = picture_of(env.reset(seed=0)[0])
    left, top, right, bottom = next(item.box for item in env.task["scene"] if item.text == env.solution())
    box = {"left": left, "top": top, "right": right, "bottom": bottom + 5}
    zoomed = picture_of(env.step(call("zoom", **box))[0])
    assert zoomed.width == 512
    assert np.asarray(zoomed).min() < 40 < np.asarray(small.crop((*box.values(),))).min()


@pytest.mark.parametrize("box", [(-1, 0, 9, 9), (0, 0, 513, 9), (9, 9, 0, 0), (0, 0, 3, 99), (0, 0, "a", 9)])
def test_a_bad_box_is_an_error_result(box):
    (env := make(level=4)).reset(seed=0)
    messages, *_ = env.step(call("zoom", **dict(zip(("left", "top", "right", "bottom"), box, strict=True))))
    assert spelled(messages)[0].startswith("Error: ")


@pytest.mark.parametrize(
    "reply", ["3", " 3.", "Three.", "There are 3 red circles.", r"\boxed{3}", "<think>1, 2</think>3", "**3**"]
)
def test_one_number_is_paid(reply):
    assert verify_number(reply, THREE).score == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "4",
        "33",
        "3.5",
        "-3",
        ".3",
        "3 or 4",
        "3, four",
        "2-3",
        "3 3",
        "not 3",
        "3 is wrong",
        "3?",
        "3 blue circles",
        "3+",
        "<think>3",
        "3 " + "a" * 200,
    ],
)
def test_anything_else_is_not(reply):
    assert verify_number(reply, THREE).score == 0
