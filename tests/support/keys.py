"""`muster keys` and `muster usage`, run in this process."""

import json

from click.testing import CliRunner

from muster.launcher.cli.main import cli


def command(*words):
    """Its standard output. Raises what the command raises."""
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False, standalone_mode=False).stdout


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def add_key(name, deployments, *flags):
    """The headers for its requests."""
    (secret,) = command("keys", "add", name, "--deployments", deployments, *flags).splitlines()
    return bearer(secret)


def usage_of(deployment):
    return {row.pop("name"): row for row in json.loads(command("usage", deployment, "--json"))["keys"]}
