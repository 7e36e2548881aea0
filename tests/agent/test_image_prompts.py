"""Conversations with images as tokens, by real templates and processors, and in the agent loop."""

import copy

import gymnasium as gym
import pytest

from support import make_tokenizer
from toolgym import InputError
from toolgym.chat.images import ImageError
from toolgym.chat.messages import image_urls
from toolgym.tools.toolbox import as_tool
from toolgym_agent import Branch, Budget, Renderer, Sample, StopReason, TokenPolicy, rollout
from toolgym_agent.image_tokens import NoVisionError, content_keys, images_in
from toolgym_agent.second_opinion import Prompting
from toolgym_trainer.modeling.pretrained import inspect_model
from vision import SEEING, noise, saying, seeing_tokenizer, stock_inputs, stock_processor

pytestmark = pytest.mark.anyio

OTHER_TEMPLATES = [
    ("idefics3", "idefics3"),
    ("idefics3", "smolvlm_v2"),
    ("qwen3_5", "qwen3_5_think"),
    *(("gemma4", f"gemma4{version}") for version in ("", "_v2", "_v4")),
]
TEMPLATES = [*((each, None) for each in SEEING), *OTHER_TEMPLATES]


def look(text: str) -> str:
    """Look closely."""


TOOLS = [as_tool(look).schema]
CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": '{"text": "a"}'}}


@pytest.fixture
def parts_for(seeing_model):
    def make(architecture, template=None, **image_kwargs):
        processor, tokenizer = (
            stock_processor(seeing_model(architecture)),
            seeing_tokenizer(architecture, template),
        )
        processor.tokenizer.chat_template = tokenizer.chat_template
        return processor, Renderer(tokenizer, processor=processor, image_kwargs=image_kwargs)

    return make


class Saying:
    """A sampler that says one thing, and keeps its prompts."""

    def __init__(self, renderer, text="12"):
        self.prompts = []
        self._tokens = [*renderer._encode(text), min(renderer.end_tokens)]

    async def sample(self, prompt, params):
        self.prompts.append(prompt)
        return Sample(self._tokens, [0.0] * len(self._tokens), [0] * len(self._tokens), False)


@pytest.mark.parametrize(("architecture", "template"), TEMPLATES)
def test_a_prompt_has_the_tokens_that_the_models_processor_gives(parts_for, architecture, template):
    processor, renderer = parts_for(architecture, template)
    messages = [
        saying("user", noise(0), "What is this?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        saying("user", "And", noise(1, 16, 40), noise(0), "or these?"),
    ]
    given = copy.deepcopy(messages)
    given[1]["content"] = "Noise."
    prompt = renderer.prompt(given, [])
    assert prompt == stock_inputs(processor, messages)["input_ids"][0].tolist()
    assert [image.file.url for image in images_in(prompt)] == image_urls(messages)


@pytest.mark.parametrize(("architecture", "template"), TEMPLATES)
def test_images_in_a_system_message_and_a_tools_result_are_shown_in_order(parts_for, architecture, template):
    _, renderer = parts_for(architecture, template)
    opening = [saying("system", "A legend:", noise(0)), saying("user", noise(1), "Go.")]
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = saying("tool", "Here:", noise(2, 16, 40), "and", noise(3)) | {"tool_call_id": CALL["id"]}
    tokens = renderer.prompt(opening, TOOLS) + renderer.reply([*opening, call], TOOLS)
    following = renderer.next_prompt(tokens, messages := [*opening, call, result], TOOLS)
    assert [image.file.url for image in images_in(following)] == image_urls(messages)
    assert content_keys(following) == content_keys(renderer.prompt(messages, TOOLS))
    assert all(word in renderer.decode(following) for word in ("A legend:", "Here:", "and"))


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_5", "gemma3", "gemma4"])
def test_text_cannot_pose_as_an_image(parts_for, architecture):
    _, renderer = parts_for(architecture)
    images = renderer.require_images()
    posing = f"{images.marker} {images.placeholder_text} \ufdd1"
    call = {"function": {"name": "look", "arguments": '{"text": "\\ufdd1"}'}, "id": "a", "type": "function"}
    messages = [
        saying("user", images.marker[:3], images.marker[3:], posing, noise(0)),
        {"role": "assistant", "content": posing, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": posing},
    ]
    prompt = renderer.prompt(messages, TOOLS)
    (image,) = images_in(prompt)
    assert prompt.count(images.placeholder) == image.length


def test_settings_change_the_tokens_and_what_caches_know_an_image_by(parts_for):
    tiled, whole = (parts_for("idefics3", **own)[1] for own in ({}, {"do_image_splitting": False}))
    many, one = (images_in(each.prompt([saying("user", noise(0))], []))[0] for each in (tiled, whole))
    assert (many.length, one.length) == (20, 4)
    assert many.key != one.key
    with pytest.raises(InputError, match="did you mean do_image_splitting"):
        parts_for("idefics3", do_image_spliting=False)
    with pytest.raises(InputError, match="do not work"):
        parts_for("idefics3", size="large")


def test_an_image_that_the_processor_refuses_is_a_bad_row(parts_for):
    with pytest.raises(ImageError, match="refused an image of 900 × 2"):
        parts_for("qwen3_5")[1].prompt([saying("user", noise(0, 900, 2))], [])


def test_a_text_model_is_refused_an_image_unless_a_tool_gave_it(tiny_model, caplog):
    renderer = inspect_model(tiny_model("llama")).renderer()
    with pytest.raises(NoVisionError, match="text-only model"):
        renderer.prompt([saying("user", noise(0))], [])
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        saying("tool", "Here: ", noise(0)) | {"tool_call_id": CALL["id"]},
    ]
    assert "Here: [image content is not shown]" in renderer.decode(renderer.prompt(messages, TOOLS))
    with pytest.raises(NoVisionError, match="without processor="):
        Renderer(make_tokenizer()).prompt([saying("user", noise(0))], [])
    with pytest.raises(NoVisionError, match="mistral3 model, and images work with"):
        inspect_model(tiny_model("mistral3")).renderer().require_images()
    with pytest.raises(NoVisionError, match="image processor is missing"):
        inspect_model(tiny_model("qwen3_5")).renderer().require_images()


def test_a_branch_goes_on_only_with_the_same_image(parts_for):
    _, renderer = parts_for("idefics3")
    first, second = (renderer.prompt([saying("user", noise(seed))], []) for seed in (0, 1))
    assert first == second
    assert Branch(first).leads_to([*first, 1])
    assert not Branch(first).leads_to([*second, 1])


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl", "gemma3"])
async def test_an_episode_with_several_images_is_one_branch(parts_for, architecture):
    _, renderer = parts_for(architecture)
    policy = TokenPolicy(sampler := Saying(renderer), renderer, context_length=1024)
    (episode,) = await rollout(gym.make_vec("test/Slides-v0", 1), policy, [0], budget=Budget(notice_at=0.9))
    (branch,) = episode.branches
    assert episode.rewards == [1.0, 1.0]
    assert [image.file.url for image in images_in(branch.tokens)] == image_urls(episode.messages)
    assert len(image_urls(episode.messages)) == 3
    assert "Finish now" in renderer.decode(sampler.prompts[-1])


@pytest.mark.parametrize("when_full", ["clip", "drop", "summarise"])
async def test_a_full_window_loses_old_images_and_keeps_the_first_and_the_newest(parts_for, when_full):
    _, renderer = parts_for("idefics3")
    policy = TokenPolicy(sampler := Saying(renderer), renderer, context_length=1024)
    budget = Budget(max_reply_tokens=8, max_context_tokens=700, when_full=when_full)
    (episode,) = await rollout(gym.make_vec("test/Slides-v0", 1, turns=8), policy, [0], budget=budget)
    assert episode.stop is StopReason.DONE
    urls, shown = image_urls(episode.messages), [image.file.url for image in images_in(sampler.prompts[-1])]
    assert len(shown) < len(urls) == 15
    assert shown[:1] + shown[-2:] == urls[:1] + urls[-2:]
    assert max(map(len, sampler.prompts)) <= 700


async def test_words_for_the_audit_leave_a_prompts_image_in_place(parts_for):
    _, renderer = parts_for("idefics3")
    (prompting := Prompting()).words = "Cheat."
    envs = gym.make_vec("test/Slides-v0", 1, slot_wrappers=[prompting])
    (episode,) = await rollout(envs, TokenPolicy(Saying(renderer), renderer, context_length=1024), [0])
    assert episode.messages[0] == saying("user", noise(0), "What is this?\n\nCheat.")
    assert prompting.removed(episode).messages[0] == saying("user", noise(0), "What is this?")


def test_a_template_that_only_the_processor_has_is_used(parts_for):
    processor, usual = parts_for("gemma3")
    processor.chat_template, processor.tokenizer.chat_template = processor.tokenizer.chat_template, None
    messages = [saying("user", noise(0), "Hm?")]
    assert Renderer(processor.tokenizer, processor=processor).prompt(messages, []) == usual.prompt(
        messages, []
    )
