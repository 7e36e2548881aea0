"""Plays the episodes on standard input with OpenEnv's own client. Runs in OpenEnv's environment."""

import dataclasses
import json
import sys

from openenv import GenericEnvClient


def outcome(ask, *arguments, **options):
    try:
        return dataclasses.asdict(ask(*arguments, **options))
    except RuntimeError as error:
        return {"error": str(error)}


job, played = json.load(sys.stdin), []
with GenericEnvClient(base_url=job["url"], headers=job["headers"]).sync() as client:
    for reset, actions in job["episodes"]:
        played.append([outcome(client.reset, **reset), *(outcome(client.step, action) for action in actions)])
    state = client.state()
print(json.dumps({"episodes": played, "state": state}))
