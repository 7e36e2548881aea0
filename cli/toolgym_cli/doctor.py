"""`toolgym doctor`"""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from toolgym.errors import require_choice
from toolgym_cli.options import Json
from toolgym_cli.probes import PARTS, Finding
from toolgym_cli.terminal import plain, stdout
from toolgym_trainer.children import Child

PROBE_SECONDS = 180
_STYLES = {"works": "green", "missing": "yellow", "broken": "red"}


def doctor(
    parts: Annotated[
        list[str] | None, Argument(metavar="[PART]...", help=f"By default all: {', '.join(PARTS)}.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try each optional part for real, and say how to fix those that do not work.

    The status is 1 if a part is broken, or if one that you name is missing.
    """
    findings = {}
    for name in [require_choice("part", each, PARTS) for each in parts or PARTS]:
        findings[name] = found = _probe(name)
        if not as_json:
            stdout.print(
                plain(f"{name:8}"), plain(f"{found.state:8}", _STYLES[found.state]), plain(found.detail)
            )
            if found.fix:
                stdout.print(plain(f"{'':18}{found.fix}", "dim"))
    if as_json:
        print(json.dumps({name: asdict(found) for name, found in findings.items()}))
    if any(each.state == "broken" or (parts and each.state == "missing") for each in findings.values()):
        raise Exit(1)


def _probe(name: str) -> Finding:
    """In a process of its own, since a broken library may crash or hang."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", "-m", "toolgym_cli.probes", name, scratch]
        child = Child(command, {}, subprocess.DEVNULL)
        try:
            ending = child.how_it_ended(PROBE_SECONDS) or f"did not end within {PROBE_SECONDS} s"
        finally:
            child.end()
        if (report := Path(scratch, "finding.json")).exists():
            return Finding(**json.loads(report.read_bytes()))
    return Finding("broken", f"its trial {ending}", PARTS[name].to_mend)
