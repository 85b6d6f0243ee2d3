"""Runs the real Claude Code, Codex CLI and opencode against the real front and a scripted model.

    npm install --global @anthropic-ai/claude-code @openai/codex opencode-ai
    scripts/sealed python -m tests.front.real_agents [--agent NAME] [--template NAME_OR_FILE]

Each agent gets the settings that docs/tasks/coding-agents.md gives, and an empty home. It passes if it reads a file
through one of its tools, prints the answer, and has over 90% of its second prompt cached.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.front.agents import BUILT_IN, NOTE, QUESTION, calling, front_with
from tests.front.harness import MODEL

KEY = "secret"
LEAST_CACHED = 0.9
TIMEOUT_S = 180


def claude(url, home):
    settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": MODEL}
    return ["claude", "-p", QUESTION], settings, ("Read", {"file_path": str(home / "note.txt")})


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "{MODEL}"\nmodel_provider = "muster"\n\n'
        f'[model_providers.muster]\nname = "muster"\nbase_url = "{url}/v1"\nenv_key = "MUSTER_API_KEY"\n'
    )
    command = ["codex", "exec", "--skip-git-repo-check", QUESTION]
    return command, {"MUSTER_API_KEY": KEY}, ("exec_command", {"cmd": "cat note.txt"})


def opencode(url, home):
    options = {"baseURL": f"{url}/v1", "apiKey": "{env:MUSTER_API_KEY}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {MODEL: {}}}
    (home / "opencode.json").write_text(json.dumps({"model": f"muster/{MODEL}", "provider": {"muster": provider}}))
    return ["opencode", "run", QUESTION], {"MUSTER_API_KEY": KEY}, ("read", {"filePath": str(home / "note.txt")})


AGENTS = {agent.__name__: agent for agent in (claude, codex, opencode)}


def run(front, agent):
    """Whether it passed, and what to say about it."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "note.txt").write_text(NOTE)
        command, settings, call = agent(front.server.url, Path(folder))
        environment = {"PATH": os.environ["PATH"], "HOME": folder} | settings
        with calling(front, *call) as model:
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT_S}
            ended = subprocess.run(command, cwd=folder, env=environment, **options)
    if ended.returncode or NOTE not in ended.stdout or len(model.turns) != 2:
        said = (ended.stdout + ended.stderr)[-2000:]
        return False, f"exited with {ended.returncode} after {len(model.turns)} turns:\n{said}"
    _, tokens, cached = model.turns[1]
    return cached > LEAST_CACHED * tokens, f"{cached / tokens:.1%} of {tokens:,} tokens cached"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agent", action="append", choices=AGENTS, help="all three by default")
    parser.add_argument("--template", action="append", help="every built-in one by default")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run it under scripts/sealed, or the agents will call their makers")
    failures = 0
    for template in options.template or BUILT_IN:
        with front_with(template, api_key=KEY) as front:
            for name in options.agent or AGENTS:
                passed, outcome = run(front, AGENTS[name])
                if not passed:
                    failures += 1
                print(f"{'ok' if passed else 'FAILED':6} {template:14} {name:9} {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
