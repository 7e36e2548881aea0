"""Questions about the invented world. A level is the number of passages that lead to the answer."""

import random

from toolgym.data.sources import Row
from toolgym_tasks.search.world import RELATIONS, world_of

LEVELS = (1, 2, 3, 4)

# What is named in the question, and the relations that lead from it to the answer.
KINDS = (
    "person birthplace",
    "book author",
    "ship captain",
    "company founder",
    "town mayor",
    "person teacher",
    "book author birthplace",
    "ship builder founder",
    "person employer seat",
    "town river source",
    "company founder teacher",
    "book setting mayor",
    "book author birthplace river",
    "ship captain employer seat",
    "person birthplace river source",
    "company seat mayor teacher",
    "book publisher founder birthplace",
    "ship port river source climber",
    "book author teacher birthplace mayor",
    "person employer founder birthplace river",
    "company seat mayor employer founder",
)
TEST_ONLY_KINDS = (
    "ship port",
    "river source climber",
    "ship port mayor employer",
    "book setting river source climber",
)


def make_problem(rng: random.Random, split: str, level: int | None = None) -> Row:
    level = level or rng.choice(LEVELS)
    kinds = KINDS + TEST_ONLY_KINDS * (split == "test")
    chosen = rng.choice([each for each in kinds if each.count(" ") == level])
    world = world_of(split)
    while True:
        kind, *steps = chosen.split()
        path = [rng.choice(world.names[kind])]
        description = path[0]
        for step in steps:
            relation = RELATIONS[kind][step]
            kind, description = relation.target, relation.description.format(description)
            path.append(world.facts[path[-1], step])
        if len(set(path)) == len(path):  # a loop would be a short cut
            break
    return {
        "question": f"{'Who' if kind == 'person' else 'What'} is {description}?",
        "answer": path[-1],
        "path": path[:-1],
        "kind": chosen.replace(" ", "_"),
        "level": level,
    }
