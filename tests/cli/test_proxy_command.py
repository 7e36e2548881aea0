import signal
import subprocess
import sys

import httpx
import openai

from toolgym_agent import load_episodes
from toolgym_trainer import load_recipe, train

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_trained_run_is_served_and_its_episodes_are_saved(tiny_model, tmp_path):
    settings = [f"model={tiny_model('talker')}", "env.id=test/Digits-v0", "steps=1", "tasks_per_step=1"]
    train(load_recipe(None, settings), run := tmp_path / "run")
    command = [sys.executable, "-m", "toolgym_cli", "proxy", "--model", run, "--port", "0"]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out.jsonl"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            base_url = server.stdout.readline().strip()
            urls = [httpx.post(f"{base_url}/episodes").json()["base_url"] for _ in range(2)]
            replies = [
                openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
                    model="policy", messages=HELLO, temperature=0, max_tokens=8
                )
                for url in (base_url, *urls)
            ]
            finishes = [httpx.post(f"{urls[0]}/finish", json={"reward": each}) for each in ("high", 0.5, 1)]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert [each.status_code for each in finishes] == [400, 200, 404]
    finished, left_open = load_episodes(tmp_path / "out.jsonl")
    assert (finished.reward, left_open.reward) == (0.5, None)
    assert {each.choices[0].message.content for each in replies} == {finished.messages[-1]["content"]}
    assert len(finished.branches[0].tokens) == replies[1].usage.total_tokens
