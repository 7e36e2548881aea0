"""Run folders for the viewer to show, in which every text tries to be markup."""

import json

from support import call, make_tokenizer
from toolgym_agent import Branch, StopReason, Trajectory
from toolgym_trainer import load_recipe
from toolgym_trainer.run.folder import RunFolder

MARKUP = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1">&amp; $style \u2028é'
TOKENIZER = make_tokenizer()


def episode(step, group, member):
    reply, result, answer = call("look", word=f"w{step}"), f"seen {group}", f"answer {step}-{group}-{member}"
    said = [
        ("user", f"question {group} {MARKUP}"),
        ("assistant", reply),
        ("tool", result),
        ("assistant", answer),
    ]
    branch = Branch()
    for role, text in said:
        start = len(branch.tokens)
        branch.tokens += TOKENIZER.encode(text)
        branch.positions += range(start, len(branch.tokens)) if role == "assistant" else ()
    branch.logprobs = [-place / 10 for place in range(len(branch.positions))]
    return Trajectory(
        task="even" if group % 2 == 0 else MARKUP,
        index=100 + group,
        group=group,
        member=member,
        messages=[{"role": role, "content": text} for role, text in said],
        opening=1,
        rewards=[0.0, member / 2],
        stop=StopReason.REPLY_LIMIT if (step, member) == (2, 0) else StopReason.DONE,
        reason=f"because {member} {MARKUP}",
        parts={MARKUP: 1.0},
        branches=[branch],
        trained=group != 1,
    )


def add_step(folder, step):
    folder.save_episodes(
        "step", step, [episode(step, group, member) for group in range(4) for member in range(3)]
    )
    numbers = {"sampled_tokens": 9, "entropy": 0.5, "logprob_gap": 1e-6, "staleness": 0, "sample_seconds": 2}
    folder.log(
        {"step": step, "reward": step / 10, "grad_norm": float("nan") if step == 3 else step, **numbers}
    )


def make_run(path, *settings, steps=6):
    folder = RunFolder(path)
    folder.create(load_recipe(None, [f"model={json.dumps(MARKUP)}", *settings]), "rows")
    folder.unlock()
    folder.tokenizer.write_text(TOKENIZER.backend_tokenizer.to_str(), encoding="utf-8")
    folder.save_episodes("eval", 0, [episode(0, 0, 1)])
    for step in range(1, steps + 1):
        add_step(folder, step)
    examples = [{"file": "step-000002", "line": 4}]
    folder.add_warning({"step": 2, "kind": "tied", "task": "", "text": MARKUP, "examples": examples})
    return folder
