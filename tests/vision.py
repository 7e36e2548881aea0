"""Tiny vision-language models with their publishers' templates and processors, and pictures to show them."""

import functools
import json

import numpy as np
import torch
from PIL import Image

import toolgym
from support import ARCHITECTURES, make_tokenizer, real_template, share_of_digits
from toolgym.chat.images import read_image
from toolgym.chat.messages import image_urls

_QWEN_TOKENS = {
    "eos": "<|im_end|>",
    "special": ("<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    "image_token": "<|image_pad|>",
}
_QWEN_IMAGES = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_TEXT = {**ARCHITECTURES["qwen3_moe"], "initializer_range": 0.15}
_GEMMA4_TOKENS = {
    "eos": "<turn|>",
    "special": ("<bos>", "<|turn>", "<|video|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"),
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "pad_token": "<pad>",
}
_GEMMA4_TOWER = {
    **_TOWER,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "patch_size": 4,
    "pooling_kernel_size": 2,
}
_GEMMA4_IMAGES = {
    "image_processor_type": "Gemma4ImageProcessor",
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "max_soft_tokens": 70,
}


def _qwen(architecture, template, **tower):
    shape = ARCHITECTURES[architecture]
    tower = shape["vision_config"] | {"patch_size": 4, "num_position_embeddings": 16, **tower}
    return shape | {"vision_config": tower}, template, _QWEN_TOKENS, _QWEN_IMAGES, {}


def _gemma4(**text):
    text = ARCHITECTURES["gemma4"]["text_config"] | {"vocab_size_per_layer_input": 288, **text}
    shape = {"model_type": "gemma4", "text_config": text, "vision_config": _GEMMA4_TOWER}
    return shape, "gemma4_v10", _GEMMA4_TOKENS, _GEMMA4_IMAGES, {}


# A config, a chat template, special tokens, the image processor's settings, and the processor's own.
SEEING = {
    "idefics3": (
        {
            "text_config": {**_TEXT, "model_type": "llama", "pad_token_id": 0},
            "vision_config": {**_TOWER, "image_size": 16, "patch_size": 4},
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        "smolvlm",
        {
            "eos": "<end_of_utterance>",
            "special": ("<|im_start|>", "<fake_token_around_image>", "<global-img>"),
            "image_token": "<image>",
        },
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
    ),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_nothink"),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_nothink"),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl"),
    "qwen2_5_vl": (
        {
            "text_config": ARCHITECTURES["qwen3_vl"]["text_config"],
            "vision_config": ARCHITECTURES["qwen3_5"]["vision_config"] | {"patch_size": 4, "window_size": 16},
        },
        "qwen2_5_vl",
        _QWEN_TOKENS,
        _QWEN_IMAGES,
        {},
    ),
    "gemma3": (
        {
            "text_config": {
                **_TEXT,
                "layer_types": ["sliding_attention", "full_attention"],
                "sliding_window": 12,
                "query_pre_attn_scalar": 32,
            },
            "vision_config": {**_TOWER, "image_size": 32, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "gemma3",
        {
            "eos": "<end_of_turn>",
            "special": ("<bos>", "<start_of_turn>"),
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"image_seq_length": 16},
    ),
    "gemma4": _gemma4(),
    # As the larger Gemma 4 models are, in which an image's tokens see each other.
    "gemma4_large": _gemma4(use_bidirectional_attention="vision", sliding_window=40),
}


def seeing_tokenizer(architecture, template=None):
    _, own_template, tokens, *_ = SEEING[architecture]
    named = {key: value for key, value in tokens.items() if key.endswith("_token")}
    special = (*tokens["special"], *named.values())
    tokenizer = make_tokenizer(real_template(template or own_template), tokens["eos"], special, **named)
    tokenizer.bos_token = "<bos>" if "<bos>" in special else None
    return tokenizer


@functools.cache
def save_seeing_model(folder, architecture):
    from transformers import AutoConfig, AutoModelForImageTextToText

    shape, _, _, images, processor = SEEING[architecture]
    tokenizer, path = seeing_tokenizer(architecture), folder / f"seeing-{architecture}"
    ids = {
        name: tokenizer.get_vocab().get(token)
        for name, token in (
            ("vision_start_token_id", "<|vision_start|>"),
            ("video_token_id", "<|video_pad|>"),
            ("video_token_id", "<|video|>"),
            ("audio_token_id", "<|audio|>"),
            ("boi_token_id", getattr(tokenizer, "boi_token", "")),
            ("eoi_token_id", getattr(tokenizer, "eoi_token", "")),
            ("image_token_id", tokenizer.image_token),
        )
        if token in tokenizer.get_vocab()
    }
    common = {"vocab_size": 288, "initializer_range": 0.15, "bos_token_id": None, "pad_token_id": None}
    text = {**common, "eos_token_id": tokenizer.eos_token_id, **shape["text_config"]}
    config = AutoConfig.for_model(**{"model_type": architecture, **shape, **ids, "text_config": text})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():  # Gemma 3's projection starts as zeros
        if parameter.ndim > 1 and not {"language_model", "text_model", "lm_head"} & {*name.split(".")}:
            torch.nn.init.normal_(parameter, std=0.15)
    if architecture == "gemma3":  # or its tied output layer would only ever repeat the last token
        model.get_input_embeddings().weight.data *= 0.2
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    (path / "preprocessor_config.json").write_text(json.dumps(images))
    (path / "processor_config.json").write_text(json.dumps(processor))
    return str(path)


def noise(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saying(role, *parts):
    """A message of texts and PIL images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else toolgym.image_part(part)
        for part in parts
    ]
    return {"role": role, "content": content}


def stock_processor(folder):
    from toolgym_trainer.modeling.pretrained import read_config
    from toolgym_trainer.modeling.processors import load_processor

    return load_processor(str(folder), read_config(str(folder)))


def stock_inputs(processor, messages, asking=True):
    """What transformers alone makes of a conversation."""
    images = [read_image(url).pixels() for url in image_urls(messages)]
    plain = [
        each | {"content": [part if "text" in part else {"type": "image"} for part in each["content"]]}
        if isinstance(each["content"], list)
        else each
        for each in messages
    ]
    text = processor.tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=asking)
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def stock_image_logprobs(module, processor, datum):
    """The model's own pass, in which its own code encodes, places, numbers and masks the images."""
    from toolgym_agent.image_tokens import ImageToken, images_in

    images = [image.file.pixels() for image in images_in(datum.tokens)]
    inputs = {"input_ids": torch.tensor([datum.tokens[:-1]])}
    if images:
        given = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
        types = torch.tensor([[int(isinstance(token, ImageToken)) for token in datum.tokens[:-1]]])
        inputs |= {
            name: types if name.endswith("token_type_ids") else value
            for name, value in given.items()
            if name not in ("input_ids", "attention_mask")
        }
    logprobs = module(**inputs, use_cache=False).logits[0].float().log_softmax(-1)
    return logprobs[[each - 1 for each in datum.positions], [datum.tokens[each] for each in datum.positions]]


class Slides(toolgym.ChatEnv):
    """Shows one picture, and after each reply but the last two more. Each reply is paid for its digits."""

    def __init__(self, rows=6, turns=2, **kwargs):
        super().__init__([{"seed": number} for number in range(rows)], verifier=share_of_digits, **kwargs)
        self.turns = turns

    def begin(self, task):
        return [saying("user", noise(task["seed"]), "What is this?")]

    def _outcome_of(self, reply):
        from toolgym.env import Outcome

        seed, done = self.task["seed"] + 1000 * (len(self.messages) - 2), len(self.messages) == 2 * self.turns
        more = [saying("user", "And", noise(seed + 100, 16, 32), "or", noise(seed + 200), "?")]
        turn = toolgym.Turn("", share_of_digits(reply["content"], self.task), done)
        return Outcome(turn, [] if done else more)


toolgym.register("test/Slides-v0", Slides)
