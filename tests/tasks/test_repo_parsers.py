"""Properties of the readers of patches, reports and source."""

import ast
import inspect
import json
import subprocess
import textwrap
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repositories import git, write
from toolgym import InputError
from toolgym_tasks.repo.issue import Issue
from toolgym_tasks.repo.mutations import mutations_of
from toolgym_tasks.repo.outcomes import START, judge, read_log, read_report
from toolgym_tasks.repo.patches import make_patch, patched

LINES = st.sampled_from(
    ["a\n", "b\n", "\n", "é\r\n", "--- a\n", "++ b\n", "@@ -1 +1 @@\n", "\\ x\n", "\f\n", "end"]
)
FILES = st.dictionaries(st.sampled_from(["a.py", "b/c d.py", "é"]), st.lists(LINES, min_size=1).map("".join))


def after(files, patch, reverse=False):
    contents = {path: text.encode() for path, text in files.items()}
    contents |= patched(patch, contents.get, reverse)
    return {path: content.decode() for path, content in contents.items() if content is not None}


@given(FILES, FILES)
def test_a_patch_leads_from_one_tree_to_the_other_and_back(old, new):
    patch = make_patch(old, new)
    assert (after(old, patch), after(new, patch, reverse=True)) == (new, old)


@given(FILES, FILES, st.integers(0, 200), st.text(max_size=3))
def test_a_damaged_patch_applies_or_is_refused(old, new, place, damage):
    patch = make_patch(old, new)
    with suppress(InputError):
        assert all(
            isinstance(text, str) for text in after(old, patch[:place] + damage + patch[place + 2 :]).values()
        )


def test_gits_own_patches_apply(tmp_path):
    long = "".join(f"line {number}\n" for number in range(40))
    old = {"gone": "a\n", "moved": long, "é ü.py": "a\nb", "same": "x\n"}
    new = {"new/empty": "", "there": long.replace("line 7", "seven"), "é ü.py": "a\nc\n", "same": "x\n"}
    git(write(tmp_path, old), "init", "-q")
    git(tmp_path, "add", "-A")
    git(tmp_path, "commit", "-qm", "Old")
    git(tmp_path, "rm", "-q", "gone", "moved")
    git(write(tmp_path, new), "add", "-A")
    patch = subprocess.check_output(["git", "-C", tmp_path, "diff", "--cached", "-M"], text=True)
    assert (after(old, patch), after(new, patch, reverse=True)) == (new, old)


RECORDS = st.fixed_dictionaries(
    {"test": st.sampled_from(["a::b", "", 1, None]), "status": st.sampled_from(["PASSED", "x", [], None])},
    optional={"called": st.sampled_from([1, [1]]), "place": st.none(), "message": st.just({})},
)


@given(st.lists(RECORDS.map(json.dumps) | st.text()), st.integers(0, 9))
def test_nothing_else_in_a_report_or_a_log_makes_up_for_a_failure(lines, place):
    issue = Issue(id="", fail_to_pass=("a::b",))
    report = [*lines[:place], '{"test": "a::b", "status": "FAILED"}', *lines[place:]]
    assert judge(issue, read_report("\n".join(report).encode(), "")).score == 0
    log = [START, "PASSED a::b", *lines, "FAILED a::b - x", "PASSED a::b", ">>>>> End Test Output"]
    assert judge(issue, read_log("\n".join(log), None)).score == 0


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("module", [textwrap, json.decoder, json.encoder])
def test_each_mutation_parses_and_changes_the_program(module, ending):
    source = f"def f(é):\n    return 'ü' if not(é) else (é\n + 1)\n{inspect.getsource(module)}".replace(
        "\n", ending
    )
    mutations, tree = mutations_of(source), ast.dump(ast.parse(source))
    assert len(mutations) > 50
    for mutation in mutations[:4] + mutations[4::3]:
        assert ast.dump(ast.parse(mutation.applied(source))) != tree
