import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import psutil
import pytest
from playwright.sync_api import expect

import learning  # noqa: F401  it registers tasks
from browsing import chromium, find_chromium, viewing
from support import call, make_tokenizer
from toolgym import InputError
from toolgym_agent import Branch, StopReason, Trajectory, load_episodes
from toolgym_agent.stored_images import ImageFolder
from toolgym_cli.viewer.page import write_page
from toolgym_cli.viewer.runs import Runs
from toolgym_trainer import load_recipe, train
from toolgym_trainer.run.folder import RunFolder
from vision import noise, saying, seeing_tokenizer

MARKUP = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1">&amp; $style \u2028é'
TOKENIZER = make_tokenizer()
expect.set_options(timeout=30_000)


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
    folder.log({"step": step, "reward": step / 10, "grad_norm": float("nan"), **numbers})


def make_run(path, steps=6):
    folder = RunFolder(path)
    folder.create(load_recipe(None, [f"model={json.dumps(MARKUP)}"]), "rows")
    folder.unlock()
    folder.tokenizer.write_text(TOKENIZER.backend_tokenizer.to_str(), encoding="utf-8")
    folder.save_episodes("eval", 0, [episode(0, 0, 1)])
    for step in range(1, steps + 1):
        add_step(folder, step)
    examples = [{"file": "step-000002", "line": 4}]
    folder.add_warning({"step": 2, "kind": "tied", "task": "", "text": MARKUP, "examples": examples})
    return folder


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("TOOLGYM_REQUIRE_BROWSER") else pytest.skip)(
            "there is no Chromium on PATH"
        )
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message))
    page.on(
        "request", lambda each: re.match("file:|data:|http://127.0.0.1:", each.url) or faults.append(each)
    )
    yield page
    assert (faults, page.evaluate("window.ran"), page.locator("img:not(.image img)").count()) == ([], None, 0)
    page.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    make_run((folder := tmp_path_factory.mktemp("runs")) / "<i>first")
    make_run(folder / "second", steps=2)
    return folder


@pytest.fixture(scope="module", params=["server", "file"])
def address(request, runs, tmp_path_factory):
    if request.param == "server":
        with viewing(runs) as address:
            yield address
    else:
        file = tmp_path_factory.mktemp("page") / "runs.html"
        subprocess.run([sys.executable, "-m", "toolgym_cli", "view", runs, "--html", file], check=True)
        yield file.as_uri()


def curves(page, title):
    script = (
        "canvas => Chart.getChart(canvas).data.datasets.map(each => [each.label, each.data.map(p => p.y)])"
    )
    return dict(page.get_by_role("img", name=f"{title} by step").evaluate(script))


def test_runs_are_overlaid_and_can_be_hidden(page, address):
    page.goto(address)
    expect(page.locator("figure")).to_have_count(8)
    assert curves(page, "Reward") == {
        "<i>first, reward": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
        "second, reward": [0.1, 0.2],
    }
    assert curves(page, "Test score") == {"<i>first, test": [0.5], "second, test": [0.5]}
    expect(page.locator("figure.empty")).to_contain_text(["KL"])
    page.get_by_role("checkbox").first.uncheck()
    assert curves(page, "Seconds") == {"second, sampling": [2, 2]}


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({"first": "2", "last": "3"}, 24),
        ({"kind": "eval"}, 1),
        ({"task": "even"}, 37),
        ({"task": "103"}, 18),
        ({"least": "0.6"}, 24),
        ({"most": "0", "first": "6"}, 4),
        ({"stop": "reply_limit"}, 4),
        ({"text": "ANSWER 5-2-"}, 3),
        ({"text": '"w4"'}, 12),
        ({"text": "because 2 </script>"}, 24),
        ({"text": ".*"}, 0),
        ({"run": "second"}, 25),
    ],
)
def test_filters(page, address, filters, count):
    page.goto(address)
    expect(page.get_by_role("status")).to_have_text("The newest 50.")
    for name, value in filters.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name in ("kind", "stop", "run") else field.fill)(value)
    expect(page.get_by_role("status")).to_have_text(f"{count} found.")
    expect(page.locator("#rows tr")).to_have_count(count)


def test_a_group_stands_side_by_side_and_all_of_it_is_text(page, address):
    page.goto(address)
    page.get_by_role("button", name="Show more").click()
    page.get_by_text("answer 1-2-1").click()
    members = page.locator("article")
    expect(members.locator("h3")).to_have_text(["Reward 0", "Reward 0.5", "Reward 1"])
    assert len({each.bounding_box()["y"] for each in members.all()}) == 1
    chosen = page.locator("article.chosen")
    assert chosen.locator(".reason").text_content() == f"because 1 {MARKUP}"
    assert chosen.locator(".call").text_content() == 'look({"word": "w1"})'
    assert chosen.locator("mark.trained").all_text_contents() == [call("look", word="w1"), "answer 1-2-1"]
    assert chosen.locator(".context").all_text_contents() == [f"question 2 {MARKUP}", "seen 2"]


def test_a_warning_leads_to_its_examples(page, address):
    page.goto(address)
    assert MARKUP in page.locator(".warning").first.text_content()
    page.get_by_role("button", name="Example 1").first.click()
    expect(page.locator("article.chosen mark").last).to_have_text("answer 2-1-1")
    expect(page.locator("mark.trained")).to_have_count(0)


def test_the_page_follows_a_run_through_a_torn_line_a_damaged_file_and_the_servers_end(page, tmp_path):
    folder = make_run(tmp_path, steps=2)
    with viewing(tmp_path) as address:
        page.goto(address)
        expect(page.get_by_role("status")).to_have_text("25 found.")
        add_step(folder, 3)
        expect(page.get_by_role("status")).to_have_text("37 found.")
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"step": 4, "rew')
        folder.episodes("step", 1).write_text("{]\n")
        expect(page.get_by_role("status")).to_contain_text(re.compile("25 found.*step-000001.jsonl, line 1"))
        assert [*curves(page, "Reward").values()] == [[0.1, 0.2, 0.3]]
    expect(page.get_by_role("alert")).to_contain_text("has stopped")


def test_a_run_that_starts_later_joins_and_a_click_on_its_curve_lists_it(page, tmp_path):
    make_run(tmp_path / "b")
    with viewing(tmp_path) as address:
        page.goto(address)
        expect(page.get_by_role("checkbox")).to_have_count(1)
        later = make_run(tmp_path / "a", steps=0)
        later.log({"step": 1, "reward": 0.55, "by_task": {MARKUP: {"reward": 0.2}, "other": {"reward": 0.9}}})
        expect(page.locator("figure")).to_have_count(9)
        assert curves(page, "Reward by task") == {f"a, {MARKUP}": [0.2], "a, other": [0.9]}
        chart = page.get_by_role("img", name="Reward by step")
        where = "canvas => Chart.getChart(canvas).getDatasetMeta(1).data[0].getCenterPoint()"
        chart.click(position=chart.evaluate(where))
        expect(page.locator("[name=run] :checked")).to_have_text("a")


def test_damaged_files_are_named_and_the_rest_is_shown(page, tmp_path):
    folder = make_run(tmp_path / "runs/run", steps=2)
    for file in (folder.episodes("eval", 0), folder.tokenizer):
        file.write_bytes(file.read_bytes()[:-50])
    (tmp_path / "runs/other").mkdir()
    (tmp_path / "runs/other/config.yaml").write_text("mine: 1")
    write_page(Runs([tmp_path / "runs"]), tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".warning")).to_contain_text(["is not a run's", "eval-000000.jsonl"])
    page.locator("[name=run]").select_option("run")
    page.locator("#rows tr").first.press("Enter")
    expect(page.locator("article")).to_have_count(3)
    expect(page.get_by_role("dialog")).to_contain_text("Tokens are left out")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_real_runs_marks_are_its_sampled_tokens(page, tiny_model, tmp_path):
    settings = [f"model={tiny_model('talker')}", "env.id=test/Talk-v0", "steps=1", "tasks_per_step=1"]
    train(load_recipe(None, [*settings, "eval.tasks=1", "env.max_reply_tokens=24"]), tmp_path / "run")
    write_page(Runs([tmp_path / "run"]), tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    page.locator("#rows tr").nth(1).click()
    expect(page.locator("article")).to_have_count(8)
    (branch,) = (first := load_episodes(tmp_path / "run/episodes/step-000001.jsonl")[0]).branches
    marks = page.locator("article.chosen mark.trained").all_text_contents()
    turns = list(zip(branch.positions, branch.turns, strict=True))
    sampled = [[branch.tokens[at] for at, turn in turns if turn == own] for own in range(len(first.rewards))]
    assert marks == TOKENIZER.batch_decode(sampled)


def make_run_with_images(path):
    """Its one step is a group that shares a wide picture. The second member's tool gave a lost one."""
    folder, tokenizer = make_run(path, steps=0), seeing_tokenizer("idefics3")
    folder.tokenizer.write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    prompt = tokenizer.encode(f"aaaa{'<image>' * 64}?")
    group = [
        dataclasses.replace(
            episode(1, 0, member),
            messages=[
                saying("user", "Before", noise(0, 3000, 20), MARKUP),
                {"role": "assistant", "content": f"reply {member}"},
                saying("tool", noise(member + 1)),
            ],
            branches=[Branch([*prompt, *tokenizer.encode("b")], [len(prompt)])],
        )
        for member in range(2)
    ]
    folder.save_episodes("step", 1, group)
    lost = json.loads(folder.episodes("step", 1).read_text().splitlines()[1])["messages"][2]["content"][0]
    (path / "episodes/images" / lost["image_url"]["url"]).unlink()
    return folder


def assert_images_are_shown(page, address):
    page.goto(address)
    page.get_by_text("reply 1").click()
    wide = page.get_by_alt_text("An image from the user, 3000 × 20 pixels")
    for image, width in ((wide, 3000), (page.get_by_alt_text("An image from the tool, 24 × 16 pixels"), 24)):
        expect(image).to_have_js_property("naturalWidth", width)
    assert page.locator("[data-role=user] pre").all_text_contents() == ["Before", MARKUP]
    expect(page.locator("article.chosen .warning")).to_contain_text("is missing")
    assert page.locator("article.chosen .context").text_content() == "aaaa<image>×64?"
    assert wide.bounding_box()["width"] < page.viewport_size["width"]
    wide.click()
    assert wide.bounding_box()["width"] == 3000


def test_images_are_shown_and_a_report_holds_each_once(page, tmp_path):
    for name in "ab":
        make_run_with_images(tmp_path / "runs" / name)
    with viewing(tmp_path / "runs") as address:
        assert_images_are_shown(page, address)
    write_page(Runs([tmp_path / "runs"]), file := tmp_path / "page.html")
    assert file.read_text("utf-8").count("data:image/png;base64,") == 2
    assert_images_are_shown(page, file.as_uri())


def test_lists_read_no_image_and_only_checked_images_are_served(tmp_path, monkeypatch):
    path = make_run_with_images(tmp_path).episodes("step", 1)
    altered, linked = (tmp_path / "episodes/images").iterdir()
    path.write_text(path.read_text().replace(linked.name, "../../config.yaml"))
    altered.write_text("<script>window.ran=1</script>")
    with monkeypatch.context() as patch:
        patch.delattr(ImageFolder, "read")
        found = Runs([tmp_path])
        listed = json.dumps([found.read(key) for key in ("runs", "episodes/0/step-000001")])
    assert ("base64" in listed, "config.yaml" in listed, altered.name in listed) == (False, False, True)
    assert found.read(f"images/{altered.name}") == {"fault": f"the image {altered} has been altered"}
    for key in ("images/../../config.yaml", f"images/../images/{linked.name}", "images/"):
        with pytest.raises(KeyError):
            found.read(key)


def test_the_server_is_on_loopback_and_serves_only_its_runs(runs):
    with viewing(runs) as address, httpx.Client(base_url=address, trust_env=False) as client:
        (server,) = (
            each
            for each in psutil.Process().children()
            if "view" in each.cmdline()[3:4] and _serves(each, address)
        )
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        assert client.get("runs", headers={"Host": "example.test"}).status_code == 403
        for key in ("episodes/0/..%2Fconfig.yaml", "episodes/2/step-000001", "config.yaml"):
            assert client.get(key).status_code == 404


def _serves(process, address):
    return any(f":{each.laddr.port}/" in address for each in process.net_connections())


def test_the_file_holds_plain_json_with_no_angle_bracket(runs, tmp_path):
    for _ in range(2):
        write_page(Runs([runs / "second"]), file := tmp_path / "page.html")
    blocks = dict(
        re.findall(r'<script type="application/json" id="(.*?)">(.*)</script>\n', file.read_text("utf-8"))
    )
    assert (len(blocks), "<" in "".join(blocks.values())) == (7, False)
    assert json.loads(blocks["episodes/0/step-000002"])[0]["reason"] == f"because 0 {MARKUP}"


def test_a_file_of_episodes_is_a_run_without_curves(runs, tmp_path):
    shutil.copy(runs / "second/episodes/step-000001.jsonl", file := tmp_path / "saved.jsonl")
    found = Runs([file])
    assert found.read("runs")[0]["tests"] == []
    assert (len(found.read("episodes/0/saved")), found.read("tokens/0/saved")) == (12, None)


def test_bad_input_is_refused_and_nothing_is_lost(runs, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        write_page(Runs([runs]), notes)
    assert notes.read_text() == "mine"
    for path, cause in [
        (tmp_path, "holds no run"),
        (tmp_path / "no", "no run folder"),
        (notes, "must end in"),
    ]:
        with pytest.raises(InputError, match=cause):
            Runs([path])
    make_run(tmp_path / "later").config.write_text("{format: 2, versions: {}}")
    with pytest.raises(InputError, match="has format 2"):
        Runs([tmp_path / "later"])
