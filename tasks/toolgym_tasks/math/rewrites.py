"""Rules that make a word problem harder to guess: a number that plays no part, or another question.

Most published problems use each of their numbers once, and their story gives the question away. So a model
can do well on them without reading either (Patel et al., 2021). Each rule leaves alone what it cannot read.
"""

import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

_THINGS = (
    "apples", "bags", "balloons", "books", "bottles", "boxes", "cakes", "cards", "chairs", "coins", "cookies",
    "crayons", "cups", "dolls", "eggs", "flowers", "games", "hats", "letters", "marbles", "oranges",
    "peaches", "pencils", "plates", "rocks", "shirts", "stamps", "stickers", "toys",
)  # fmt: skip
_KINDS = ("red", "green", "blue", "yellow", "white", "small", "large", "old", "new", "plain")
_NAMES = ("Ava", "Ben", "Carla", "Elena", "Grace", "Hugo", "Jamal", "Kira", "Luis", "Noah", "Omar", "Rosa")
_VERBS = {
    "are": "be", "ate": "eat", "baked": "bake", "bought": "buy", "caught": "catch", "collected": "collect",
    "drew": "draw", "earned": "earn", "found": "find", "got": "get", "grew": "grow", "had": "have",
    "has": "have", "have": "have", "lost": "lose", "made": "make", "ordered": "order", "picked": "pick",
    "planted": "plant", "played": "play", "ran": "run", "read": "read", "received": "receive", "saw": "see",
    "scored": "score", "served": "serve", "sold": "sell", "spent": "spend", "took": "take", "used": "use",
    "walked": "walk", "washed": "wash", "watched": "watch", "were": "be", "won": "win", "wrote": "write",
}  # fmt: skip
_PRESENT = {"has": "does", "have": "do"}
_UNITS = re.compile(
    r"(second|minute|hour|day|week|month|year|time|cent|dollar|point|mile|meter|pound|inche)s"
)
_PRONOUN = re.compile(r"\b(he|she|they|it|him|her|his|them|their|we|you|i|there)\b", re.IGNORECASE)
_SMALL_WORD = (
    r"(?:and|of|in|on|at|to|for|from|with|more|less|fewer|times|as|is|was|has|his|this|each|how|the|a)\b"
)
_PLURAL = rf"(?:(?!{_SMALL_WORD})[a-z-]+ ){{0,2}}?(?!{_SMALL_WORD})(?:[a-z]+s|people|children|fish)\b(?!')"
_WHEN = r"(?:on|in|during|at|for|from|last|this) (?:the |her |his |a )?(?:first |second )?[A-Za-z]+|\w+day"
_AMOUNT = re.compile(rf"(?P<number>\d+)(?: (?P<what>{_PLURAL}))?(?: (?P<when>{_WHEN}))?")
_BARE_AMOUNT = re.sub(r"\?P<\w+>", "?:", _AMOUNT.pattern)
_STATEMENT = re.compile(
    r"(?:^|(?<=[.,] )|(?<=\band )|(?<=\bbut )|(?<=\b[Ii]f ))"
    r"(?P<who>(?:(?:[Aa]|[Tt]he|[Hh]is|[Hh]er|[Mm]rs?\.) )?\w+) "
    rf"(?:also |then )?(?P<verb>{'|'.join(_VERBS)}) "
    rf"(?P<amounts>{_BARE_AMOUNT}(?:,? (?:and )?{_BARE_AMOUNT})*)(?=[.,](?!\d)| and | but )"
)
_ASKS_ABOUT_ANYTHING = re.compile(
    r"\b(things|items|objects|fruits?|toys|they)\b|how many (more )?(did|do|does|are|were|will|would|can)\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[Mm]r\.)(?<!\b[Mm]s\.)(?<!\b[Mm]rs\.) ")


@dataclass(frozen=True)
class Problem:
    story: str
    question: str  # the last sentence, with any "If ..." that opens it
    expression: str

    @classmethod
    def of(cls, text: str, expression: str) -> "Problem":
        *story, question = _SENTENCE_END.split(text)
        return cls(" ".join(story), question, expression)

    @property
    def text(self) -> str:
        sentences = _SENTENCE_END.split(f"{self.story} {self.question}".strip())
        return " ".join(sentence[:1].upper() + sentence[1:] for sentence in sentences)


@dataclass(frozen=True)
class _Fact:
    who: str
    verb: str
    what: str
    when: str
    number: int


def rewritten(problem: Problem, rng: random.Random) -> Problem:
    """Apply rules that fit, chosen by `rng`. The result's `expression` solves it."""
    rules = rng.sample([_another_thing, _another_kind, _another_person], 3)
    longer = next(filter(None, (rule(problem, rng) for rule in rules)), None)
    questions = [*_other_questions(problem), *(_other_questions(longer) if longer else ())]
    if questions and (not longer or rng.random() < 0.6):
        return rng.choice(questions)
    return longer or (rng.random() < 0.25 and _unrelated_fact(problem, rng)) or problem


def _other_questions(problem: Problem) -> Iterator[Problem]:
    """Ask for the difference or the sum of two facts that differ in one respect."""
    facts = _facts(problem.story)
    for more, less in itertools.permutations(facts, 2):
        differences = [
            name for name in ("who", "verb", "what", "when") if getattr(more, name) != getattr(less, name)
        ]
        if more.number <= less.number or len(differences) != 1:
            continue
        if not (questions := _questions(more, less, differences[0])):
            continue
        compared, added = questions
        if more.verb == "had" and len(_numbers(problem.story)) > sum(fact.verb == "had" for fact in facts):
            compared, added = f"{compared} at first", added and f"{added} at first"
        yield Problem(problem.story, f"{compared}?", f"{more.number} - {less.number}")
        if added and len(_numbers(problem.story)) > 2:
            yield Problem(problem.story, f"{added}?", f"{more.number} + {less.number}")


def _questions(more: _Fact, less: _Fact, difference: str) -> tuple[str, str] | None:
    """The question for their difference, and the one for their sum if that makes sense."""
    verb, when = _VERBS[more.verb], f" {more.when}".rstrip()
    do = _PRESENT.get(more.verb, "did")
    does = f"{more.verb} there" if verb == "be" else f"{do} {more.who} {verb}"
    if difference == "what":
        return (
            f"How many more {more.what} than {less.what} {does}{when}",
            f"How many {more.what} and {less.what} {does}{when}",
        )
    if difference == "when" and more.when and less.when:
        return (
            f"How many more {more.what} {does}{when} than {less.when}",
            f"How many {more.what} {does}{when} and {less.when}",
        )
    if difference == "who" and not _PRONOUN.search(f"{more.who} {less.who}"):
        return (
            f"How many more {more.what} {does}{when} than {less.who}",
            f"How many {more.what} {do.replace('does', 'do')} {more.who} and {less.who} {verb}{when}",
        )
    if difference == "verb" and not {"have", "be"} & {verb, _VERBS[less.verb]}:
        return f"How many more {more.what} {does} than {_VERBS[less.verb]}{when}", ""
    return None


def _facts(story: str) -> list[_Fact]:
    """What the story states outright. A verb is left out if it is also used in a way that is not read."""
    facts: list[_Fact] = []
    statements = [*_STATEMENT.finditer(story)]
    for statement in statements:
        verb, who = statement["verb"], re.sub(r"^(A|a|The) ", "the ", statement["who"])
        who = who.lower() if _PRONOUN.match(who) else who
        if who in ("he", "she") and facts and len({fact.who for fact in facts}) == 1:
            who = facts[0].who
        is_all_read = len(re.findall(rf"\b{verb}\b", story)) == sum(s["verb"] == verb for s in statements)
        amounts = [*_AMOUNT.finditer(statement["amounts"])]
        what = amounts[0]["what"]
        if not is_all_read or not what or (_VERBS[verb] == "be") != (who.lower() == "there"):
            continue
        for amount in amounts:
            when = amount["when"] or amounts[-1]["when"] or ""
            facts.append(_Fact(who, verb, amount["what"] or what, when, int(amount["number"])))
    if 0 < sum(fact.verb in ("has", "have", "are", "were") for fact in facts) < len(_numbers(story)):
        return []  # the rest of the story may change what there is
    return facts if len({replace(fact, number=0) for fact in facts}) == len(facts) else []


def _another_thing(problem: Problem, rng: random.Random) -> Problem | None:
    """Where the question is about pens, "had 5 pens" becomes "had 5 pens and 8 cups"."""
    if not (what := _asked_about(problem)):
        return None
    return _beside(problem, what, _unused(_THINGS, problem, rng), rng)


def _another_kind(problem: Problem, rng: random.Random) -> Problem | None:
    """All pens become red pens, and "had 5 red pens" becomes "had 8 blue pens and 5 red pens"."""
    what = _asked_about(problem)
    if not what or " " in what or any(re.search(rf"\b{kind}\b", problem.text) for kind in _KINDS):
        return None
    if re.search(rf"[a-z](?<!many)(?<!more)(?<!the)(?<!some) {what}\b", problem.text):
        return None  # they are of some kind already
    own, other = rng.sample(_KINDS, 2)
    story, question = (
        re.sub(rf"\b{what}\b", f"{own} {what}", text) for text in (problem.story, problem.question)
    )
    return _beside(Problem(story, question, problem.expression), f"{own} {what}", f"{other} {what}", rng)


def _another_person(problem: Problem, rng: random.Random) -> Problem | None:
    """Someone else does what a sentence says, where the question names the one whom it is about."""
    asked = re.search(r"[Hh]ow [\w ]+? (?:did|does|will|would|can|could) (\w+) (?!and)", problem.question)
    if not asked or re.search(r"\b(they|together|combined)\b", problem.question):
        return None
    who = asked[1]
    sentences = _SENTENCE_END.split(problem.story)
    own = rf"{who} (?:{'|'.join(_VERBS)}) (?:\$ )?\d+ (?!.*\b(?:than|as|more|to|from|of|and|but|if)\b).*\."
    alike = [sentence for sentence in sentences if re.fullmatch(own, sentence, re.IGNORECASE)]
    if not alike or _PRONOUN.fullmatch(who):
        return None
    name = _unused(_NAMES, problem, rng)
    words = re.sub(r"\d+", lambda _: _new_number(problem, rng), rng.choice(alike)[len(who) :])
    words = re.sub(r"\b(his|her)\b", "the", words)
    # Anywhere else, the next sentence could seem to be about the new person.
    places = [place for place, after in enumerate(sentences) if after.lower().startswith(who.lower())]
    if not _PRONOUN.search(problem.question):
        places.append(len(sentences))
    sentences.insert(rng.choice(places), name + words)
    return replace(problem, story=" ".join(sentences))


def _unrelated_fact(problem: Problem, rng: random.Random) -> Problem | None:
    """Add a sentence about other things, unless the question could take them in."""
    if not problem.story or _ASKS_ABOUT_ANYTHING.search(problem.question):
        return None
    forms = ["There are {} in a room nearby.", "A shop in town sold {} last week.", "A neighbor found {}."]
    if not _PRONOUN.search(problem.text):
        name = _unused(_NAMES, problem, rng)
        forms += [f"{name} has {{}}.", f"{name} bought {{}} yesterday."]
    fact = rng.choice(forms).format(f"{_new_number(problem, rng)} {_unused(_THINGS, problem, rng)}")
    is_last = rng.random() < 0.5 and not re.search(r"\b(it|them)\b", problem.question)
    return replace(problem, story=f"{problem.story} {fact}" if is_last else f"{fact} {problem.story}")


def _asked_about(problem: Problem) -> str | None:
    """What the question counts, if every number in the problem says what it counts too."""
    asked = re.search(rf"[Hh]ow many (?:more )?({_PLURAL}) (?!and|than)", problem.question)
    named = re.findall(rf"\d (?:more )?{_PLURAL}", problem.text)
    if not asked or _UNITS.fullmatch(asked[1].split()[-1]) or len(named) < len(_numbers(problem.text)):
        return None
    return None if re.search(r"\b(them|ones|rest)\b", problem.text) else asked[1]


def _beside(problem: Problem, what: str, other: str, rng: random.Random) -> Problem | None:
    if not (
        places := [
            *re.finditer(rf"(?<![\d.$] )(?<![\d.])\b\d+ (more )?{what}\b(?! (?:of|than))", problem.story)
        ]
    ):
        return None
    story, is_first = problem.story, rng.random() < 0.5
    chosen = rng.sample(places, min(len(places), rng.choice([1, 1, 2])))
    for place in sorted(chosen, key=re.Match.start, reverse=True):
        extra = f"{_new_number(problem, rng)} {place[1] or ''}{other}"
        both = f"{extra} and {place[0]}" if is_first else f"{place[0]} and {extra}"
        story = story[: place.start()] + both + story[place.end() :]
    return replace(problem, story=story)


def _unused(words: tuple[str, ...], problem: Problem, rng: random.Random) -> str:
    text = problem.text.lower()
    return rng.choice([word for word in words if word.lower()[:-1] not in text] or words)


def _numbers(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)?", text)


def _new_number(problem: Problem, rng: random.Random) -> str:
    """One of the others' size, so that it does not stand out."""
    used = _numbers(problem.text)
    near = int(float(rng.choice(used)))
    while (number := str(rng.randint(max(2, near // 2), 2 * near + len(used) + 5))) in used:
        pass
    return number
