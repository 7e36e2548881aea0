import pytest
from torch.testing import assert_close

from toolgym_agent import Branch, StopReason, Trajectory
from toolgym_trainer import grpo


def episode(reward, *branches, group=0):
    stop = StopReason.ERROR if reward is None else StopReason.DONE
    return Trajectory(index=0, group=group, rewards=[reward or 0.0], stop=stop, branches=list(branches))


def branch(tokens, positions):
    return Branch(tokens, positions, [-5.5] * len(positions))


def test_advantages_match_numbers_worked_by_hand():
    assert grpo.group_advantages([1, 0, 0, 0, 0]) == pytest.approx([2, -0.5, -0.5, -0.5, -0.5])


@pytest.mark.parametrize(
    "rewards", [[0.1] * 7, [0.1 + 0.2, 0.3], [1.0], [None, 1.0], [None, None], [0.1 + 0.2 - 0.3, 0]]
)
def test_ties_give_exact_zeros(rewards):
    assert grpo.group_advantages(rewards) == [0.0] * len(rewards)


def test_an_unscored_episode_is_as_if_absent():
    whole = [episode(1.0, branch([1, 2], [1])), episode(0.0, branch([1, 3, 4], [1, 2]))]
    with_failure = [whole[0], episode(None, branch([1, 5, 5, 5], [1, 2, 3])), whole[1]]
    data = [grpo.training_data(each, grpo.advantages(each)) for each in (whole, with_failure)]
    assert data[0] == data[1]
    assert [datum.inputs["advantages"] for datum in data[0]] == [[1 / 3], [-1 / 3] * 2]


def test_each_group_is_its_own_baseline_and_a_tied_one_is_skipped():
    episodes = [
        episode(reward, branch([1, 2], [1]), group=group)
        for group, reward in [(0, 5.0), (1, 1.0), (0, 7.0), (1, 1.0)]
    ]
    assert grpo.advantages(episodes) == [-1, 0, 1, 0]
    data = grpo.training_data(episodes, grpo.advantages(episodes))
    assert [datum.inputs["advantages"] for datum in data] == [[-1 / 4], [1 / 4]]


@pytest.mark.anyio
@pytest.mark.parametrize("loss", ["ppo", "importance_sampling"])
async def test_one_branch_or_one_for_each_turn_gives_the_same_gradient(open_backend, loss):
    tokens, other = list(range(10, 22)), episode(0.0, branch([10, 11, 50, 51], [2, 3]))
    gradients = []
    for branches in (
        [branch(tokens, [2, 3, 8, 9, 10])],
        [branch(tokens[:4], [2, 3]), branch(tokens, [8, 9, 10])],
    ):
        model, episodes = await open_backend().open(), [episode(1.0, *branches), other]
        await model.forward_backward(grpo.training_data(episodes, grpo.advantages(episodes)), loss)
        gradients.append([parameter.grad for parameter in model.weights.parameters.values()])
    assert_close(*gradients)
