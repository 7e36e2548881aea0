"""The `toolgym` command in this process, which is much quicker than starting one."""

import json

import typer

from toolgym_cli.main import app


def toolgym(*arguments):
    """Return its exit status. Bad input raises `InputError`."""
    return typer.main.get_command(app).main([*map(str, arguments)], "toolgym", standalone_mode=False) or 0


def result_of(capsys, *arguments, status=0):
    capsys.readouterr()
    assert toolgym(*arguments, "--json") == status
    return json.loads(capsys.readouterr().out)
