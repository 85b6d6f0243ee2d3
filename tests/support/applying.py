"""Running `muster apply` on files that a test writes."""

import json

from tests.support.commands import Background, muster


class Applied:
    """For use in `with`. Leaving stops every deployment that a file has named."""

    def __init__(self, folder, *, host=None, env=None, flags=(), **options):
        self._file, self._names, self._runs = folder / "deployments.json", set(), []
        self._flags, self._where, self._options = flags, {"host": host, "env": env}, options

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            for name in self._names:
                if failure:
                    print(self.muster("logs", name).stdout)
                if self.processes():
                    self.muster("stop", name)
        finally:
            for run in self._runs:
                run.__exit__(failure)

    def apply(self, deployments, *flags, exits=0, **defaults):
        """Its output."""
        self._file.write_text(json.dumps(defaults | {"deployments": deployments}, default=str))
        self._names.update(deployments)
        self._runs.append(run := Background("apply", self._file, *self._flags, *flags, **self._where, **self._options))
        assert run.process.wait(400) == exits, run.output
        return run.output

    def muster(self, *arguments):
        return muster(*arguments, *self._flags, **self._where)

    def status(self, name):
        return json.loads(self.muster("status", name, "--json").stdout)

    def processes(self):
        return [process for run in self._runs for process in run.processes()]
