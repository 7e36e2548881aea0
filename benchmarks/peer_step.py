"""The same step as grpo_step.py, by a peer: TRL for one turn, and for several a loop of transformers' own.

That loop reads each turn's whole context again, and trains on each episode as one padded row.
"""

import random
import tempfile

import torch
import workload


def trl_steps(arguments, model, tokenizer) -> tuple[list[float], list[float]]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times, generating, on_gpu = [], [], torch.cuda.is_available()

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            times.append(workload.now())

        on_step_end = on_train_begin

    def timed_generate(*given, **named):
        generating.append(-workload.now())
        result = generate(*given, **named)
        generating[-1] += workload.now()
        return result

    def reward(completions, **_):
        return [random.random() for _ in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=arguments.steps,
            num_generations=arguments.group,
            per_device_train_batch_size=arguments.micro,
            gradient_accumulation_steps=arguments.prompts * arguments.group // arguments.micro,
            max_completion_length=arguments.new_tokens,
            generation_kwargs=None if arguments.continuous else {"min_new_tokens": arguments.new_tokens},
            use_transformers_continuous_batching=arguments.continuous,
            gradient_checkpointing=False,
            use_cpu=not on_gpu,
            bf16=arguments.precision == "bfloat16",
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = Dataset.from_dict({"prompt": workload.prompts(arguments)})
        if arguments.images:
            tokenizer = workload.load_processor(arguments.model)
            asked = [[{"role": "user", "content": prompt}] for prompt in rows["prompt"]]
            rows = Dataset.from_dict({"prompt": asked, "image": workload.pictures(len(asked))})
            for tower in (model.model.vision_model, model.model.connector):  # as toolgym does
                tower.requires_grad_(False)
        trainer = GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, callbacks=[Clock()])
        generate, trainer._generate = trainer._generate, timed_generate
        trainer.train()
    return times, generating


def padded(rows: list[list[int]], device: torch.device) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, padding_side="left").to(device)


def plain_steps(arguments, model, tokenizer) -> tuple[list[float], list[float]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-6, fused=True)
    prompts, rng, length = workload.prompts(arguments), random.Random(0), arguments.new_tokens
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": length, "max_new_tokens": length}
    autocast = torch.autocast(device.type, torch.bfloat16, arguments.precision == "bfloat16")
    times, generating = [workload.now()], []
    for step in range(arguments.steps):
        own = prompts[step * arguments.prompts : (step + 1) * arguments.prompts]
        rows = [tokenizer.encode(prompt) for prompt in own for _ in range(arguments.group)]
        marks = [[1] * len(row) for row in rows]  # 1 for context, 2 for a sampled token, and 0 for padding
        with autocast:
            for turn in range(arguments.turns):
                for row, mark in zip(rows, marks, strict=True):
                    row += (
                        result := tokenizer.encode(workload.tool_result(rng, arguments.result_len))
                        if turn
                        else []
                    )
                    mark += [1] * len(result)
                output = model.generate(
                    padded(rows, device), attention_mask=padded(marks, device) > 0, **sampling
                )
                for row, mark, new in zip(rows, marks, output[:, -length:].tolist(), strict=True):
                    row += new
                    mark += [2] * length
        generating.append(workload.now() - times[-1])
        for start in range(0, len(rows), arguments.micro):
            tokens, mark = (padded(each[start : start + arguments.micro], device) for each in (rows, marks))
            kept = tokens.shape[1] - arguments.prompt_len
            with autocast:
                logits = model(
                    tokens, attention_mask=mark > 0, logits_to_keep=kept + 1, use_cache=False
                ).logits
            logprobs = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, -kept:, None])[..., 0]
            (logprobs * (mark[:, -kept:] == 2) * torch.randn(len(tokens), 1, device=device)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(workload.now())
    return times, generating


def main() -> None:
    arguments = workload.flags(__doc__).parse_args()
    model, tokenizer = workload.load_model(arguments.model), workload.load_tokenizer(arguments.tokenizer)
    steps = trl_steps if arguments.turns == 1 else plain_steps
    workload.report(arguments, *steps(arguments, model, tokenizer))


if __name__ == "__main__":
    main()
