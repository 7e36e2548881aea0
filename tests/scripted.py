"""Samplers and policies that say what a test tells them to."""

from support import make_tokenizer
from toolgym_agent import Renderer, Reply, Sample, TokenPolicy


class Scripted:
    """Spells its replies a byte at a time, which is not how the tokenizer would spell them."""

    def __init__(self, tokenizer, replies, ending=None):
        ending = [tokenizer.eos_token_id] if ending is None else ending
        self.replies = [
            [id for character in text for id in tokenizer.encode(character)] + ending for text in replies
        ]
        self.prompts = []

    async def sample(self, prompt, params):
        turn = len(self.prompts)
        self.prompts.append(list(prompt))
        whole = self.replies[turn]
        tokens = whole[: params.max_tokens]
        return Sample(tokens, [-turn - 1.0] * len(tokens), [turn] * len(tokens), cut_off=tokens != whole)


def scripted_policy(replies, context=10_000):
    tokenizer = make_tokenizer()
    return TokenPolicy(Scripted(tokenizer, replies), Renderer(tokenizer), context_length=context)


class Says:
    """A policy from a function of the episode, giving text."""

    def __init__(self, words):
        self.words = words

    async def reply(self, episode, *, max_tokens, seed):
        return Reply(self.words(episode))


def assert_exact(episode, sampler):
    """Each sampled token is trained once, in the context that it was sampled in."""
    trained = []
    for branch in episode.branches:
        for turn in sorted(set(branch.turns)):
            places = [
                place for place, each in zip(branch.positions, branch.turns, strict=True) if each == turn
            ]
            trained.append((turn, (branch.tokens[: places[0]], [branch.tokens[place] for place in places])))
        assert branch.logprobs == [-turn - 1.0 for turn in branch.turns]
        assert branch.versions == branch.turns
    assert [pair for _, pair in sorted(trained)] == list(zip(sampler.prompts, sampler.replies, strict=True))
