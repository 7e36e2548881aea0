"""`toolgym list` and `toolgym new`"""

import importlib.util
import inspect
import json
import keyword
import re
import shlex
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Literal

from gymnasium.envs.registration import EnvSpec
from typer import Argument, Option

from toolgym import ChatEnv, InputError
from toolgym.errors import describe
from toolgym.registry import env_creator, import_tasks, task_specs
from toolgym_cli.options import Json
from toolgym_cli.terminal import note, plain, stdout

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(?:[-_][A-Za-z0-9]+)*")
_TEMPLATES = {
    "count": ("Count", "asks how often a letter occurs in a word"),
    "state": ("Bank", "asks the model to move money between accounts"),
}
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "src/$package/__init__.py",
    "$template/task.py": "src/$package/task.py",
    "test.py": "tests/test_$package.py",
}


def list_tasks(
    modules: Annotated[list[str] | None, Argument(help="Modules that register more tasks.")] = None,
    as_json: Json = False,
) -> None:
    """List the tasks."""
    for module in modules or ():
        import_tasks(module)
    summaries = {id: _summary(spec) for id, spec in sorted(task_specs().items())}
    if as_json:
        print(json.dumps([{"id": id, "summary": summary} for id, summary in summaries.items()]))
        return
    width = max(map(len, summaries), default=0)
    for id, summary in summaries.items():
        stdout.print(plain(f"{id:{width}}  {summary}".rstrip()))


def _summary(spec: EnvSpec) -> str:
    try:
        creator = env_creator(spec)
    except Exception as error:  # noqa: BLE001  one broken task must not hide the others
        return f"(cannot be loaded: {describe(error, 100)})"
    return "" if creator is ChatEnv else inspect.cleandoc(creator.__doc__ or "").partition("\n")[0]


def new(
    name: Annotated[Path, Argument(help="The pack's name, which is also its new folder.")],
    template: Annotated[
        Literal["count", "state"],
        Option(help="count: a question with an answer. state: tools that change state."),
    ] = "count",
) -> None:
    """Write an installable task pack, with a task, a verifier and tests."""
    package = name.name.lower().replace("-", "_")
    if not _NAME.fullmatch(name.name) or keyword.iskeyword(package):
        raise InputError(
            f"{name.name!r} cannot name a package; use letters, digits and hyphens, as in my-tasks"
        )
    if name.exists() and (not name.is_dir() or any(name.iterdir())):
        raise InputError(f"{name} exists and is not an empty folder")
    if (spec := importlib.util.find_spec(package)) and spec.origin:
        raise InputError(
            f"{package} is a module already, which the pack would clash with; choose another name"
        )
    task, purpose = _TEMPLATES[template]
    words = {"name": name.name, "package": package, "id": f"{name.name}/{task}-v0"}
    words |= {"template": template, "task": task, "purpose": purpose}
    for source, target in _FILES.items():
        text = files(__package__).joinpath(Template(f"pack/{source}.in").substitute(words)).read_text("utf-8")
        path = name / Template(target).substitute(words)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(words), "utf-8")
    stdout.print(plain(words["id"]))
    folder = shlex.quote(str(name if name.is_absolute() else f"./{name}"))
    note(f"Wrote {name}. Next:\n  pip install -e {folder}\n  pytest {folder}", "dim")
