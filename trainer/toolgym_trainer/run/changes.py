"""What may differ between a run's recipe and the one that it goes on with, by a resume or as a branch."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from toolgym.errors import InputError
from toolgym_trainer.config.recipe import Recipe

# These say where and for how long a run goes on, and do not describe one.
HOUSEKEEPING = ("steps", "checkpoint", "backend", "sampler", "rollout", "ray_address", "trackers", "monitors")
_WINDOW = ("max_context_tokens", "when_full")
# A resume may change these, and they decide what is learnt.
COURSE = ("steps", "optimizer", *(f"{task}.{key}" for task in ("env", "mix.*") for key in _WINDOW))
_ON_RESUME = (*HOUSEKEEPING, *COURSE, "eval")
# The weights, the optimizer's state and the place in the data have a meaning only under these.
_FIXED = (
    *("model", "lora", "seed", "eval.kwargs", "algorithm.episodes", "algorithm.min_reward"),
    *("env.id", "env.kwargs", "mix.*.id", "mix.*.kwargs", "mix.*.eval_kwargs", "mix.*.weight"),
)
SCORING = ("eval.tasks", "eval.samples", "eval.temperature", "eval.top_p")


def changes_between(saved: Recipe, recipe: Recipe, *, branching: bool) -> list[dict[str, Any]]:
    """Return each changed setting's `key`, `from` and `to`, or raise if one cannot change."""
    changes = [
        {"key": key, "from": then, "to": now}
        for key, then, now in _differences(saved.model_dump(), recipe.model_dump())
    ]
    has_critic = [each.algorithm.advantages == "gae" for each in (saved, recipe)]
    for change in changes:
        key = change["key"]
        if is_within(key, _FIXED) or (key == "algorithm.advantages" and len({*has_critic}) > 1):
            advice = "add an entry to eval.sets" if "eval" in key else "start a new run, with model= this one"
            raise InputError(
                f"{key} differs from the run's {change['from']!r:.60}, and cannot change: {advice}"
            )
        if not branching and not is_within(key, _ON_RESUME):
            raise InputError(
                f"{key} differs from the run's {change['from']!r:.60}. A resume may change only "
                f"optimizer, eval, a task's window, {', '.join(HOUSEKEEPING)}; "
                "for more, branch a new run with --from"
            )
    return changes


def is_within(key: str, sections: tuple[str, ...]) -> bool:
    return any(fnmatchcase(f"{key}.", f"{section}.*") for section in sections)


def _differences(then: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(then, Mapping | None) and isinstance(now, Mapping | None) and (then or now):
        for name in sorted({*(then or ()), *(now or ())}):
            own = ((each or {}).get(name) for each in (then, now))
            yield from _differences(next(own), next(own), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield key, then, now
