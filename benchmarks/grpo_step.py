"""Time `toolgym train`'s own loop on fixed lengths, with random rewards so that every group is trained."""

import random
import tempfile
from pathlib import Path
from statistics import fmean

import workload

import toolgym
from toolgym_trainer import Monitor, train
from toolgym_trainer.system.process import keep_freed_memory

BARE_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"


class Noise(toolgym.ChatEnv):
    hears_cut_off_replies = True  # all are, at their fixed length

    def __init__(self, data, result_len, **kwargs):
        super().__init__(data, **kwargs)
        self.result_len, self.rng = result_len, random.Random()

    def respond(self, response):
        return toolgym.Turn(workload.tool_result(self.rng, self.result_len), self.rng.random())


class Clock(Monitor):
    def __init__(self):
        self.times, self.lines, self.started = [], [], workload.now()

    def on_start(self, description, steps_done, steps):
        self.description, self.start_up = description, workload.now() - self.started

    def on_eval(self, step, episodes):
        self.times = self.times or [workload.now()]

    def on_step(self, metrics):
        self.times.append(workload.now())
        self.lines.append(metrics)


def save_endless_model(arguments, folder: Path) -> None:
    """Its one end token is the vocabulary's last and rarest, and its template adds nothing to a prompt."""
    model, tokenizer = workload.load_model(arguments.model), workload.load_tokenizer(arguments.tokenizer)
    template = BARE_TEMPLATE
    if arguments.images:  # TRL uses the model's own template here, so only its end token is replaced
        (processor := workload.load_processor(arguments.model)).save_pretrained(folder)
        tokenizer, template = processor.tokenizer, processor.chat_template
        template = template.replace("<end_of_utterance>", "{{ eos_token }}")
    size = tokenizer.vocab_size if arguments.images else len(tokenizer)  # its added tokens are in use
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(size - 1)
    tokenizer.chat_template = template
    model.config.get_text_config().eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    keep_freed_memory()  # as the toolgym command does
    parser = workload.flags(__doc__)
    parser.add_argument("--lora-rank", type=int, help="train an adapter, and not the full weights")
    arguments = parser.parse_args()
    test, *rows = ({"question": prompt} for prompt in workload.prompts(arguments, spare=1))
    if arguments.images:
        for row, picture in zip([test, *rows], workload.pictures(len(rows) + 1), strict=True):
            row["image"] = toolgym.image_part(picture)["image_url"]["url"]
    toolgym.register("benchmark/Noise-v0", Noise, result_len=arguments.result_len, max_turns=arguments.turns)
    with tempfile.TemporaryDirectory() as folder:
        save_endless_model(arguments, Path(folder, "model"))
        recipe = {
            "model": f"{folder}/model",
            "env": {
                "id": "benchmark/Noise-v0",
                "kwargs": {"data": rows},
                "max_reply_tokens": arguments.new_tokens,
            },
            "eval": {"kwargs": {"data": [test], "max_turns": 1}},
            "steps": arguments.steps,
            "tasks_per_step": arguments.prompts,
            "group_size": arguments.group,
            "optimizer": {"learning_rate": 1e-6},
            "lora": {"rank": arguments.lora_rank} if arguments.lora_rank else None,
            "backend": {"kwargs": {"bfloat16": arguments.precision == "bfloat16"}},
            "checkpoint": {"every": arguments.steps},
        }
        train(recipe, f"{folder}/run", monitor=(clock := Clock()))
    workload.report(
        arguments,
        clock.times,
        [line["sample_seconds"] for line in clock.lines],
        start_up_s=round(clock.start_up, 1),
        sampled_tokens=round(fmean(line["sampled_tokens"] for line in clock.lines), 1),
        groups_trained=min(line["groups_trained"] for line in clock.lines),
        logprob_gap=max(line["logprob_gap"] for line in clock.lines),
        backend=clock.description,
    )


if __name__ == "__main__":
    main()
