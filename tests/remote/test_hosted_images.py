"""A hosted task's images reach its client."""

from contextlib import closing

import gymnasium as gym

import toolgym
from hosting import REMOTE, hosted
from pictures import png
from support import call, exact
from toolgym.chat.images import MAX_IMAGE_BYTES, read_image
from toolgym.chat.messages import image_urls

PICTURE = "toolgym/Picture-v0"


def test_a_hosted_episode_is_the_local_one():
    zoom = call("zoom", left=0, top=0, right=99, bottom=99)
    with hosted(PICTURE, level=4) as url, closing(gym.make(REMOTE, url=url)) as remote:
        assert remote.unwrapped.shows_images
        first, second = (
            (env.reset(options={"index": 5})[0], env.step(zoom)[0])
            for env in (remote, gym.make(PICTURE, level=4))
        )
        assert first == second


def test_a_client_may_ask_for_text_only():
    with hosted(PICTURE, level=4) as url, closing(gym.make(REMOTE, url=url, images=False)) as env:
        messages = env.reset()[0] + env.step(call("zoom", left=0, top=0, right=99, bottom=99))[0]
        assert (image_urls(messages), env.unwrapped.shows_images) == ([], False)


def test_the_largest_image_fits_in_a_message_and_in_a_group():
    large = png().ljust(MAX_IMAGE_BYTES, b"\0")
    toolgym.register(
        task := "test/LargeImage-v0",
        data=[{"question": "Q", "answer": "A", "image": large}],
        verifier=exact,
        group_verifier=lambda conversations, task: [len(image_urls(each)) for each in conversations],
    )
    with hosted(task) as url, closing(gym.make(REMOTE, url=url).unwrapped) as env:
        messages, _ = env.reset()
        assert read_image(*image_urls(messages)).data() == large
        assert [verdict.score for verdict in env.group_verifier([messages] * 2, env.task)] == [1, 1]


def test_hosted_rows_that_differ_only_in_their_image_are_not_copies():
    rows = [{"question": "Q", "answer": "A", "image": png(colour)} for colour in ("red", "blue", "red")]
    toolgym.register(task := "test/SameQuestion-v0", data=rows, verifier=exact)
    with hosted(task) as url, closing(gym.make(REMOTE, url=url).unwrapped) as env:
        red, blue, again = (env.task_at(index)["row"].id for index in range(3))
    assert red == again != blue
