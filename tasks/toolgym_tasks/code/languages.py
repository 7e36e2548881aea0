"""The languages of programs that read and print: how each is asked for, compiled and run."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolgym import InputError
from toolgym.chat.markup import last_fence
from toolgym.errors import require_choice


@dataclass(frozen=True)
class Language:
    """
    Attributes:
        name: The name of its code fence, and of the language in a row.
        title: What the model is told to write in.
        file: Where the code is saved.
        run, compile: Shell commands, which are run in that file's folder.
        aliases: Other names for it.
        example: A program that exits with 0. If it does not, the sandbox is at fault, and not the model.
    """

    name: str
    title: str
    file: str
    run: str
    compile: str = ""
    aliases: Sequence[str] = ()
    example: str = ""

    @property
    def names(self) -> re.Pattern[str]:
        version = r"[\d.]*" if self == PYTHON else ""
        return re.compile(
            f"(?:{'|'.join(map(re.escape, (self.name, *self.aliases)))}){version}", re.IGNORECASE
        )

    @property
    def instruction(self) -> str:
        return f"Write it in {self.title}. Give your code in a ```{self.name} block."

    def code_in(self, response: str) -> str | None:
        return last_fence(response, self.names)


PYTHON = Language("python", "Python", "main.py", "", aliases=("py",))  # run in a fork of a warm interpreter
_BUILT_IN = (
    PYTHON,
    Language(
        "cpp",
        "C++20",
        "main.cpp",
        "./main",
        "g++ -std=c++20 -O2 -pipe -o main main.cpp",
        ("c++", "cc", "cxx"),
        "#include <iostream>\nint main() { std::cout << 1; }",
    ),
    Language(
        "c",
        "C",
        "main.c",
        "./main",
        "gcc -O2 -pipe -o main main.c -lm",
        example='#include <stdio.h>\nint main(void) { puts("1"); }',
    ),
    Language(
        "javascript",
        "JavaScript for Node.js",
        "main.js",
        "node main.js",
        aliases=("js", "node", "nodejs"),
        example="console.log(1)",
    ),
)
_SETTINGS = [field.name for field in dataclasses.fields(Language)][1:]
_SPOKEN = re.compile(
    r"(?:en|zh|es|fr|de|pt|it|ru|ja|ko|ar|hi)(?:[-_]\w+)?"
    r"|english|chinese|spanish|french|german|russian|japanese",
    re.IGNORECASE,
)


def is_spoken(name: object) -> bool:
    """A data set's `language` column may be about the question."""
    return bool(_SPOKEN.fullmatch(str(name)))


class Languages:
    """The built-in table with the user's entries. One with a built-in's name changes only what it sets."""

    def __init__(self, own: Mapping[str, Mapping[str, Any]] | None) -> None:
        if not isinstance(own, Mapping | None):
            raise InputError(f"languages must map names to settings such as file and run, not {own!r:.60}")
        self._table = {language.name: language for language in _BUILT_IN}
        for name, settings in (own or {}).items():
            language = self._read(name, settings)
            self._table[language.name] = language

    def get(self, name: object) -> Language | None:
        latest_first = reversed(self._table.values())
        return next((known for known in latest_first if known.names.fullmatch(str(name).strip())), None)

    def require(self, name: object, place: str = "") -> Language:
        if language := self.get(name):
            return language
        known = ", ".join(self._table)
        raise InputError(f"{place}there is no language {name!r:.40}; use {known}, or add it with languages=")

    def _read(self, name: object, settings: object) -> Language:
        place = f"languages.{name}"
        if not (isinstance(name, str) and re.fullmatch(r"[^\s`]+", name) and isinstance(settings, Mapping)):
            raise InputError(f"{place} must be one word, with settings such as file and run")
        if (base := self.get(name)) is PYTHON:
            raise InputError(f"{place} cannot be changed; give another Python a name of its own")
        given = {require_choice(f"{place} setting", key, _SETTINGS): item for key, item in settings.items()}
        aliases = given.pop("aliases", base.aliases if base else ())
        if not isinstance(aliases, list | tuple) or not all(
            isinstance(word, str) and word for word in aliases
        ):
            raise InputError(f"{place}.aliases must be a list of names, not {aliases!r:.60}")
        for key in (key for key, item in given.items() if not isinstance(item, str)):
            raise InputError(f"{place}.{key} must be text, not {given[key]!r:.60}")
        language = dataclasses.replace(base or Language(name, name, "", ""), aliases=tuple(aliases), **given)
        if not re.fullmatch(r"\w[\w.+-]*", language.file) or not language.run.strip():
            raise InputError(f"{place} needs a file, such as main.rb, and a command to run")
        return language
