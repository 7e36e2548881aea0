"""The viewer's list, search and groups, in a real browser."""

import dataclasses
import json

import pytest
from playwright.sync_api import expect

import learning  # noqa: F401  it registers tasks
from browsing import chart, curves, viewing
from support import call
from toolgym_agent import Branch, StopReason, load_episodes
from toolgym_agent.stored_images import ImageFolder
from toolgym_cli.viewer.page import write_page
from toolgym_cli.viewer.runs import Runs
from toolgym_trainer import load_recipe, train
from viewed_runs import MARKUP, TOKENIZER, episode, make_run
from vision import noise, saying, seeing_tokenizer


def show(page, folder, episodes, address=""):
    make_run(folder / "run", steps=0).save_episodes("step", 1, episodes)
    write_page(Runs([folder / "run"]), folder / "page.html")
    page.goto(f"{(folder / 'page.html').as_uri()}#kind=step&{address}")


def press_tab_until(page, target):
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {target}")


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
        ({"text": '<tool_call>{"name": "look", "arguments": {"word": "w4"}}</tool_call>seen 1answer'}, 3),
        ({"text": "look word w4"}, 12),
        ({"outcome": "passed"}, 24),
        ({"run": "second"}, 25),
    ],
)
def test_filters(page, address, filters, count):
    page.goto(address)
    expect(page.get_by_role("status")).to_have_text("The newest 50.")
    for name, value in filters.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name in ("kind", "stop", "run", "outcome") else field.fill)(value)
    expect(page.get_by_role("status")).to_have_text(f"{count} found.")
    expect(page.locator("#rows tr")).to_have_count(count)


def test_a_shown_number_is_never_falsely_whole_and_finds_its_episodes(page, tmp_path):
    rewards = {
        "0.9996": [0.9996],
        "0.99996": [0.99996],
        "0.3333": [1 / 3],
        "1": [0.1] * 10,
        "12345.6": [12345.6],
    }
    show(page, tmp_path, [dataclasses.replace(episode(1, 0, 0), rewards=each) for each in rewards.values()])
    expect(cells := page.locator("#rows [data-name=reward]")).to_have_text([*rewards])
    for text in rewards:
        page.get_by_label("Reward from").fill(text)
        page.get_by_label("Reward to").fill(text)
        expect(cells).to_have_text([text])


def test_search_passes_over_the_worked_example_and_marks_what_it_finds(page, tmp_path):
    example = [{"role": "user", "content": "an example"}, {"role": "assistant", "content": "answer 1-0-1"}]
    group = [episode(1, 0, member) for member in range(3)]
    for own in group:
        own.messages, own.opening = example + own.messages, 3
    show(page, tmp_path, group)
    page.get_by_role("searchbox").fill("ANSWER  1-0-1")
    expect(page.locator("#rows mark")).to_have_text(["answer 1-0-1"])
    page.locator("#rows tr").click()
    expect(page.locator(".message mark")).to_have_text(["answer 1-0-1"])
    assert "".join(page.locator(".tokens mark").all_text_contents()) == "answer 1-0-1"
    page.keyboard.press("Escape")
    page.get_by_label("Whole prompts too").check()
    expect(page.get_by_role("status")).to_have_text("3 found.")


def test_a_group_shows_its_rewards_and_its_best_and_worst_as_text(page, address):
    page.goto(address)
    page.get_by_role("button", name="Show more").click()
    page.get_by_text("answer 1-2-1").click()
    expect(page.locator("#rewards button")).to_have_text(["1", "0.5", "0"])
    expect((members := page.locator("article")).locator("h3")).to_have_text(
        ["Reward 0.5", "Best: reward 1", "Worst: reward 0"]
    )
    assert len({each.bounding_box()["y"] for each in members.all()}) == 1
    chosen = page.locator("article.chosen")
    assert page.locator("#question pre").text_content() == f"question 2 {MARKUP}"
    assert chosen.locator(".reason").text_content() == f"because 1 {MARKUP}"
    assert chosen.locator(".call :is(b, dt, code)").all_text_contents() == ["look", "word", "w1"]
    assert chosen.locator(".trained .sampled").all_text_contents() == [
        call("look", word="w1"),
        "answer 1-2-1",
    ]
    chosen.locator(".sampled > *").nth(2).hover()
    expect(chosen.locator(".readout")).to_have_text('"o": logprob -0.2, probability 0.8187')
    page.locator("#rewards button").last.click()
    expect(chosen.locator("h3")).to_have_text("Worst: reward 0")
    expect(members).to_have_count(2)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_question_stays_in_sight_and_code_is_code(page, tmp_path, width):
    code = "".join(f'def f{n}():\n    return "{"x" * 200}"\n' for n in range(50))
    group = [episode(1, 0, member) for member in range(16)]
    for own in group:
        own.messages[1:2] = [{"role": "assistant", "content": call("python", code=code)}] * 3
    page.set_viewport_size({"width": width, "height": 700})
    show(page, tmp_path, group, "open=step-000001:9")
    assert page.locator(".chosen .call code").first.text_content() == code
    page.locator("article").last.locator(".readout").scroll_into_view_if_needed()
    for part in ("#question pre", "#rewards"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.locator("#group-body").evaluate("node => node.scrollWidth <= node.clientWidth")


@pytest.mark.parametrize(
    ("stop", "rule", "words"),
    [
        ("reply_limit", "lowest", "no more than the lowest finished episode"),
        ("turn_limit", "fixed", "used up its turns before it answered, so it gets the fixed reward"),
        ("context_full", "skip", "has no reward"),
        ("episode_limit", "grade", "the verifier graded what there was"),
        ("reply_limit", "", "that reply was not graded"),
    ],
)
def test_a_sentence_explains_a_cut_off_episodes_reward(page, tmp_path, stop, rule, words):
    own = dataclasses.replace(episode(1, 0, 0), stop=StopReason(stop), unfinished=rule, cut_off=True)
    show(page, tmp_path, [own, episode(1, 0, 1)], "open=step-000001:0")
    expect(page.locator(".why")).to_contain_text(words)


def test_a_warning_leads_to_its_examples(page, address):
    page.goto(address)
    assert MARKUP in page.locator(".warning").first.text_content()
    page.get_by_role("button", name="Example 1").last.click()
    expect(page.locator(".chosen .sampled").last).to_have_text("answer 2-1-1")
    expect(page.get_by_role("dialog")).to_contain_text("second, step 2")
    expect(page.locator(".trained")).to_have_count(0)


def test_the_address_holds_every_choice_through_reload_back_and_forward(page, address):
    page.goto(address)
    page.get_by_role("checkbox", name="<i>first").uncheck()
    page.get_by_label("Run", exact=False).and_(page.locator("select")).select_option("second")
    page.get_by_role("searchbox").press_sequentially("answer 1-3")
    expect(status := page.locator("#found")).to_have_text("3 found.")
    page.get_by_text("answer 1-3").nth(1).click()
    page.locator("#rewards button").first.click()
    page.reload()
    expect(page.locator(".chosen .message").last).to_contain_text("answer 1-3-2")
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_role("searchbox")).to_have_value("answer 1-3")
    assert [*curves(page, "Reward")] == ["second"]
    page.go_back()
    expect(status).to_have_text("25 found.")
    page.go_back()
    page.go_back()
    expect(page.get_by_role("checkbox", name="<i>first")).to_be_checked()
    for _ in range(4):
        page.go_forward()
    expect(page.locator(".chosen .message").last).to_contain_text("answer 1-3-2")


def test_an_address_that_names_nothing_says_so(page, address):
    page.goto(f"{address}#run=gone&open=step-000009:1&smooth=x&from=x")
    expect(page.get_by_role("dialog")).to_contain_text("not there any more")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("There is no run gone any more.")


@pytest.mark.parametrize("width", [390, 1280])
def test_the_keyboard_goes_from_a_chart_to_a_tokens_logprob_and_back(page, address, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(address)
    press_tab_until(page, page.get_by_text("All settings"))
    page.keyboard.press("Enter")
    press_tab_until(page, chart(page, "Reward"))
    for key in ("End", "ArrowDown", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#pointed")).to_have_text("step 1, second: 0.1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("12 found.")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    press_tab_until(page, page.locator("#rows tr").first)
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    press_tab_until(page, page.locator(".chosen .tokens"))
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".chosen .readout")).to_contain_text('"t": logprob -0.1')
    page.keyboard.press("Escape")
    expect(page.locator("#rows tr").nth(1)).to_be_focused()


def test_a_real_runs_marks_are_its_sampled_tokens(page, tiny_model, tmp_path):
    settings = [f"model={tiny_model('talker')}", "env.id=test/Talk-v0", "steps=1", "tasks_per_step=1"]
    train(load_recipe(None, [*settings, "eval.tasks=1", "env.max_reply_tokens=24"]), tmp_path / "run")
    write_page(Runs([tmp_path / "run"]), tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    page.locator("#rows tr").first.click()
    expect(page.locator("article")).to_have_count(2)
    (branch,) = (first := load_episodes(tmp_path / "run/episodes/step-000001.jsonl")[0]).branches
    marks = page.locator(".chosen .trained .sampled").all_text_contents()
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
    page.locator(".chosen").get_by_text("The prompt's tokens").click()
    expect(page.locator(".chosen .context")).to_have_text("aaaa<image>×64?")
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
        listed = json.dumps([found.read(key) for key in ("runs", f"episodes/step-000001/0/{tmp_path.name}")])
    assert ("base64" in listed, "config.yaml" in listed, altered.name in listed) == (False, False, True)
    assert found.read(f"images/{altered.name}") == {"fault": f"the image {altered} has been altered"}
    for key in ("images/../../config.yaml", f"images/../images/{linked.name}", "images/"):
        with pytest.raises(KeyError):
            found.read(key)
