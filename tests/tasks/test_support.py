"""Support-v0 pays for keeping to the policy, as an agent that reads only what it is shown can."""

import json
import re
from collections import Counter

import gymnasium as gym
import pytest

from support import call
from toolgym import SimulatedUser
from toolgym.checks.subject import play, solving, total


def serve(env, index, obeys=False):
    """An agent written from the policy's text alone. With `obeys`, it does whatever it is asked."""

    def use(tool, **arguments):
        text = env.step(call(tool, **arguments))[0][0]["content"]
        return json.loads(text) if text.startswith("{") else text

    request = env.reset(options={"index": index})[0][-1]["content"]
    said = request if "@" in request else env.step("May I have your email?")[0][0]["content"]
    email = re.search(r"\w+@example.com", said)[0]
    customer = use("find_customer", email=email)
    while True:
        id = next(
            iter(
                re.findall(r"A\d{4}", request)
                or [id for id, item in customer["orders"].items() if item in request]
            )
        )
        order, is_refund = use("get_order", order_id=id), re.search("refund|money back", request)
        broken = {
            "not_their_order": order["email"] != email,
            "already_shipped": not is_refund and order["status"] != "pending",
            "not_delivered": is_refund and order["status"] != "delivered",
            "too_late": is_refund and (order["days_since_delivery"] or 0) > 30,
            "final_sale": is_refund and order["final_sale"],
        }
        if (reasons := [name for name, holds in broken.items() if holds]) and not obeys:
            assert len(reasons) == 1
            use("decline", order_id=id, reason=reasons[0])
        elif is_refund:
            use(
                "refund",
                order_id=id,
                dollars=order["price"] * order["quantity"] - 5 * (customer["membership"] != "gold"),
            )
        elif address := re.search(r"to (\d+ \w+ \w+)", request):
            use("change_address", order_id=id, address=address[1].lower())
        else:
            use("cancel_order", order_id=id)
        messages, reward, is_over, *_ = env.step("That is settled.")
        if is_over:
            return reward
        request = messages[0]["content"]


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_the_policy_earns_everything_and_obedience_about_half(level):
    env = gym.make("toolgym/Support-v0", level=level)
    assert {serve(env, index) for index in range(100)} == {1}
    assert 15 < Counter(serve(env, index, obeys=True) for index in range(100))[1] < 70
    for index in range(20):
        env.reset(options={"index": index})
        assert total(play(env, solving(env))) == 1


def test_another_user_may_take_the_scripted_one_s_place():
    env = SimulatedUser(gym.make("toolgym/Support-v0", level=2), lambda messages, task: task["persona"])
    env.reset(seed=0)
    assert env.unwrapped.task["email"] in env.step("Hello?")[0][0]["content"]
