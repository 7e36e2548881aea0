"""The viewer's summary and charts, in a real browser."""

import json
import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import chart, curves, entry, pixel, viewing
from faulty import endpoint
from learning import start_training, steps_logged
from support import eventually
from toolgym_agent import load_episodes, score
from toolgym_cli.viewer.page import write_page
from toolgym_cli.viewer.runs import Runs
from toolgym_trainer import Monitor, load_recipe, train
from toolgym_trainer.run.records import write_records
from viewed_runs import MARKUP, episode, make_run

TINY = "tasks_per_step=2", "group_size=2", "eval.tasks=2", "steps=2"


def report(path):
    write_page(Runs([path]), file := path.with_suffix(".html"))
    return file.as_uri()


def titles(page):
    return page.locator("figcaption").evaluate_all("all => all.map(each => each.firstChild.data)")


def test_the_summary_says_what_was_learnt_and_what_differs(page, tmp_path):
    secrets = "env.kwargs={api_key: hush, database: 'postgresql://me:hush@db/x'}"
    for name, rate in (("a", 0.1), ("b", 0.2)):
        folder = make_run(tmp_path / "runs" / name, "steps=6", f"optimizer.learning_rate={rate}", secrets)
        folder.save_episodes("eval", 0, [episode(0, group, 0) for group in range(20)])
        folder.save_episodes(
            "eval", 6, [episode(6, group, 2 * (group < 100 * rate - 9)) for group in range(20)]
        )
        folder.save_summary({})
    folder.note_changes([{"key": "steps", "from": 4, "to": 6}])
    page.goto(report(tmp_path / "runs"))
    for text in (
        "Finished at step 6 of 6",
        f"{MARKUP} on toolgym/Calculator-v0",
        "optimizer.learning_rate 0.2",
    ):
        expect(entry(page, "b")).to_contain_text(text)
    expect(entry(page, "b")).to_contain_text(
        "Evaluation 0 before training, 0.55 at step 6.It got better: +0.55"
    )
    expect(entry(page, "a")).to_contain_text("The change could be noise: +0.05")
    expect(page.locator("#run-differences tbody tr")).to_have_text(["optimizer.learning_rate0.10.2"])
    expect(page.locator("#all-settings")).to_contain_text("steps went from 4 to 6")
    expect(page.locator("#all-settings")).to_contain_text("postgresql://me:***@db/x")
    assert "hush" not in (tmp_path / "runs.html").read_text("utf-8")


@pytest.mark.slow
def test_a_real_run_is_training_then_stopped_then_dead_then_finished(page, tiny_model, tmp_path, monkeypatch):
    settings = f"model={tiny_model('talker')}", "env.id=learning:test/Talk-v0", "env.kwargs.delay=0.1", *TINY
    recipe = load_recipe(None, [*settings, "steps=10000", "checkpoint.every=1", "env.max_reply_tokens=8"])
    (folder := tmp_path / "runs").mkdir()
    with viewing(folder) as address:
        page.goto(address)
        expect(page.locator("#runs")).to_contain_text("There is no run here yet")
        for number, state in ((signal.SIGTERM, "Stopped at step"), (signal.SIGKILL, "as after a kill")):
            before = steps_logged(folder / "run")
            with start_training(recipe, folder / "run", "--resume") as process:
                try:
                    eventually(lambda: steps_logged(folder / "run") > before)  # noqa: B023
                    expect(entry(page, "run")).to_contain_text("Training at step")
                finally:
                    process.send_signal(number)
                    process.communicate()
            expect(entry(page, "run")).to_contain_text(state)

        class Fails(Monitor):
            def on_phase(self, name, episodes):
                if name == "sampling":
                    raise MemoryError("all gone")

        with pytest.raises(Exception, match="all gone"):
            train(recipe, folder / "run", resume=True, monitor=Fails())
        expect(entry(page, "run").locator("[data-state=dead]")).to_contain_text("all gone")
        monkeypatch.setattr(Monitor, "should_stop", lambda self: True)
        train(recipe, folder / "run", resume=True)
        expect(entry(page, "run")).to_contain_text("Finished early")


def test_a_released_run_opens_and_has_a_state(page, tmp_path):
    for name in ("finished", "stopped", "dead"):
        shutil.copytree(
            Path(__file__).parents[1] / "compatibility/764745f/full", run := tmp_path / "runs" / name
        )
        if name != "finished":
            (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints")
    page.goto(report(tmp_path / "runs"))
    for name in ("finished", "stopped", "dead"):
        expect(entry(page, name)).to_contain_text(f"{name.title()} at step 2")
    page.locator("#rows tr").first.click()
    expect(page.locator(".chosen .sampled").first).to_be_visible()
    expect(page.locator(".warning")).to_have_count(0)


def test_a_whole_number_is_one_setting_however_it_is_written(page, tmp_path):
    make_run(tmp_path / "runs/a", "seed=1")
    make_run(tmp_path / "runs/b", "seed=2", "sampler.timeout=1800.0")
    page.goto(report(tmp_path / "runs"))
    expect(page.locator("#run-differences tbody th")).to_have_text(["seed"])
    expect(page.get_by_label("Mean over seeds")).to_be_visible()


def test_a_folder_of_eval_files_shows_each_score_and_its_failures(page, tmp_path):
    (folder := tmp_path / "results").mkdir()
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"question": f"{n}?", "answer": n}) + "\n" for n in range(4))
    )
    with endpoint(lambda request: {"content": r"\boxed{1}"}) as url:
        task = "toolgym/Math-v0", f"data={folder / 'rows.jsonl'}"
        flags = "--model", "a", "--model", "b", "--base-url", url, "--out", folder
        subprocess.run([sys.executable, "-m", "toolgym_cli", "eval", *task, *flags], check=True)
    (cut := folder / "b/Math-v0.jsonl").write_text(cut.read_text().splitlines(True)[0])
    with viewing(folder) as address:
        page.goto(address)
        expect(page.get_by_role("checkbox", name="jsonl")).to_have_count(2)
        expect(page.locator("#scores button")).to_have_count(2)
        assert page.evaluate("scrollY") == 0
        expect(entry(page, "b/Math-v0.jsonl")).to_contain_text("Evaluated on 1 of 4 tasks")
        expect(own := entry(page, "a/Math-v0.jsonl")).to_contain_text(
            "a on toolgym/Math-v0Score 0.25 (95% interval"
        )
        own.get_by_text("3 episodes without full reward").click()
        expect(own.locator("li").filter(has_text="Task 3 3?").locator("i")).to_contain_text("3")
        own.get_by_role("button", name="List them all").click()
        expect(page.get_by_role("status")).to_have_text("3 found.")
        expect(page.locator("#rows tr").filter(has_text="3?").locator("[data-name=reason]")).to_contain_text(
            "3"
        )
        expect(page.locator("#curves")).to_be_hidden()
        table = page.get_by_role("region", name="Scores by task and model")
        expect(table.locator("th")).to_have_text(["Score (95% interval)", "a", "b", "Math-v0"])
        expect(table.locator("td")).to_contain_text(["0.25 (", ", on 1 of 4 tasks"])
        table.get_by_role("button").last.click()
        expect(page.get_by_role("status")).to_have_text("1 found.")


def test_a_real_mix_and_real_sft_have_their_own_charts(page, tiny_model, tmp_path):
    model = f"model={tiny_model('talker')}"
    limit = "max_reply_tokens: 8"
    mix = f"mix={{talk: {{id: test/Talk-v0, {limit}}}, sums: {{id: toolgym/Math-v0, {limit}}}}}"
    train(
        load_recipe(None, [model, mix, *TINY, "eval.sets.more={id: test/Tied-v0}"]),
        tmp_path / "mix",
    )
    page.goto(report(tmp_path / "mix"))
    expect(entry(page, "mix")).to_contain_text("test/Talk-v0, toolgym/Math-v0")
    saved = map(load_episodes, sorted((tmp_path / "mix/episodes/sets/more").glob("eval-*")))
    assert curves(page, "Evaluation sets") == {"more": [score(each).mean for each in saved]}
    assert [*curves(page, "Reward by task")] == ["sums", "talk"]
    chart(page, "Evaluation sets").click(position=pixel(page, "Evaluation sets", 2, 0))
    expect(page.locator("#rows [data-name=task]")).to_have_text(["more 0", "more 1"])
    chart(page, "Reward by task").click(position=pixel(page, "Reward by task", 1, -1e-9))
    expect(page.locator("#rows [data-name=step]")).to_have_text(["step 1"] * 2)
    page.get_by_role("button", name="Clear").click()
    page.locator("[name=stop]").select_option("reply_limit")
    expect(page.locator("#rows [data-name=stop]").first).to_have_text("reply_limit")
    page.locator("#rows tr").first.click()
    expect(page.locator(".chosen .why")).to_contain_text(
        "cut off at the limit of tokens for one reply before it answered"
    )

    rows = ({"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(10))
    (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(
        load_recipe(None, [model, "env=null", "algorithm=sft", f"algorithm.episodes={data}", *TINY]),
        tmp_path / "sft",
    )
    page.goto(report(tmp_path / "sft"))
    expect(entry(page, "sft")).to_contain_text("Held-out loss")
    expect(page.locator("#rows [data-name=reward]").first).to_have_text("none")
    expect(page.locator("#rows [data-name=tokens]").first).not_to_have_text("0")
    page.locator("[name=outcome]").select_option("failed")
    expect(page.get_by_role("status")).to_have_text("0 found.")
    page.get_by_role("button", name="Clear").click()
    assert (titles(page)[:2], "Reward" in titles(page)) == (["Held-out loss", "Loss"], False)
    page.locator("#rows tr").first.click()
    expect(page.locator(".chosen .trained .sampled")).to_contain_text("A")


def test_runs_are_overlaid_and_every_number_has_a_chart(page, address):
    page.goto(address)
    assert curves(page, "Reward") == {"<i>first": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], "second": [0.1, 0.2]}
    assert curves(page, "Evaluation") == {"<i>first": [0.5], "second": [0.5]}
    assert titles(page) == [
        "Reward",
        "Evaluation",
        "Evaluation by task: even",
        "Sampled tokens",
        "Entropy",
        "Gradient norm",
        "Sampler-learner gap",
    ]
    page.get_by_label("Every logged number").check()
    page.get_by_role("checkbox", name="<i>first").uncheck()
    assert curves(page, "sample_seconds") == {"second": [2, 2]}


def test_a_nan_is_marked_and_breaks_its_line(page, address):
    page.goto(address)
    assert [math.isnan(each) for each in curves(page, "Gradient norm")["<i>first"]] == [
        step == 3 for step in range(1, 7)
    ]
    expect(page.locator("figcaption .odd")).to_have_text("× not finite, first at step 3")
    (norms := chart(page, "Gradient norm")).hover(position=pixel(page, "Gradient norm", 3, 5.7))
    assert norms.evaluate("canvas => Chart.getChart(canvas).tooltip.body[0].lines") == ["<i>first: NaN"]


def test_smoothing_and_zoom(page, address):
    page.goto(address)
    page.get_by_label("Smoothing").fill("0.5")
    assert curves(page, "Reward")["second"] == pytest.approx([0.1, (0.05 + 0.2) / 1.5])
    page.get_by_label("Smoothing").fill("0")
    start, end = (pixel(page, "Reward", step, 0.3) for step in (2.2, 3.8))
    chart(page, "Reward").drag_to(chart(page, "Reward"), source_position=start, target_position=end)
    assert (curves(page, "Reward")["<i>first"], len(curves(page, "Entropy")["<i>first"])) == (
        [0.2, 0.3, 0.4],
        3,
    )
    expect(page.get_by_role("status")).to_have_text("The newest 50.")
    page.get_by_role("button", name="Zoom out").click()
    assert len(curves(page, "Reward")["<i>first"]) == 6


def test_ten_runs_have_ten_colours_and_seeds_have_a_mean_and_a_band(page, tmp_path):
    for number in range(10):
        settings = f"seed={number % 5}", f"temperature={1 + number // 5}"
        folder = make_run(tmp_path / f"runs/run-{number + 1}", *settings, steps=0)
        write_records(
            folder.metrics_file, ({"step": n, "reward": number + 9 * (n == 1234)} for n in range(1, 2001))
        )
        folder.log({"step": 2001, "reward": number, "parts": {"a": 1, "b": 2}})
    page.goto(report(tmp_path / "runs"))
    datasets = (
        "canvas => Chart.getChart(canvas).data.datasets.map(each => [each.borderColor, each.data[0].y])"
    )
    assert len({colour for colour, _ in chart(page, "Reward").evaluate(datasets)}) == 10
    assert {"Parts: a", "Parts: b"} < {*titles(page)}
    assert (len(first := curves(page, "Reward")["run-1"]) < 700, max(first)) == (True, 9)
    page.get_by_role("checkbox", name="run-10").focus()
    assert [len(colour) == 7 for colour, _ in chart(page, "Reward").evaluate(datasets)] == [False] * 9 + [
        True
    ]
    page.get_by_label("Mean over seeds").check()
    assert [value for _, value in chart(page, "Reward").evaluate(datasets)] == [2, 0, 4, 7, 5, 9]


def test_a_click_lists_the_training_episodes_of_the_step_that_the_tooltip_names(page, tmp_path):
    folder = make_run(tmp_path / "run")
    folder.save_episodes("eval", 4, [episode(4, 0, 1)])
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(report(tmp_path / "run") + "#text=nothing&stop=error")
    expect(page.get_by_role("status")).to_have_text("0 found.")
    for title, x, y, place, count in (
        ("Reward", 4.3, 0.02, "step 4", 12),
        ("Evaluation", 3, 0.1, "eval at 4", 1),
    ):
        chart(page, title).hover(position=(where := pixel(page, title, x, y)))
        assert chart(page, title).evaluate("canvas => Chart.getChart(canvas).tooltip.title") == ["step 4"]
        chart(page, title).click(position=where)
        expect(page.locator("#rows [data-name=step]")).to_have_text([place] * count)
        expect(page.locator("#rows tr").first).to_be_in_viewport()
