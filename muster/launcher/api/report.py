"""The files of a bug report. None holds a secret, and none a request's text."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import msgspec
from msgspec.structs import replace

from muster.diagnostics.check import TIMEOUT_S, Target, build_report, gather
from muster.diagnostics.reach import Reach, ask
from muster.diagnostics.stacks import stacks_of
from muster.errors import DeploymentError, MusterError
from muster.launcher.registry.client import Client, NoController
from muster.protocol.commands import A, Ask, AskAccess, AskProgress, AskStatus
from muster.protocol.migrations import spec_of
from muster.protocol.records import LogLine, Registry
from muster.protocol.status import Status
from muster.system.masking import Masker

_STACKS_S = 60
_LEFT_OUT = "(left out; --with-output adds it)"


class BugReport:
    """What another engine or a program prints, and its arguments, may hold anything. So they need `with_output`."""

    def __init__(
        self, registry: Registry, client: Client, reach: Reach, nodes: Mapping[str, Target], *, with_output: bool
    ) -> None:
        self._registry, self._client, self._reach, self._nodes = registry, client, reach, nodes
        self._with_output = with_output
        self._silence: NoController | None = None
        self._masker = Masker()
        self._status: Status | None = None

    def files(self, more: Mapping[str, Callable[[], object]]) -> dict[str, bytes]:
        """By name. What cannot be had is listed in one of them, since a report is for when things are broken."""
        parts: dict[str, Callable[[], object]] = {
            "status.json": self._read_status,
            "stacks.txt": self._stacks,
            "settings.json": self._settings,
            "plan.json": self._plan,
            "log.txt": self._log,
            "environment.json": lambda: build_report(gather(self._reach, self._nodes, TIMEOUT_S)),
            **more,
        }
        files, missing = {}, []
        for name, read in parts.items():
            try:
                files[name] = self._encoded(read())
            except MusterError as error:
                first_line = str(error).partition("\n")[0]
                missing.append(f"{name}: {first_line}\n")
        if missing:
            files["missing.txt"] = self._encoded("".join(missing))
        return files

    @property
    def _shows_output(self) -> bool:
        return self._with_output or (self._status is not None and self._status.engine == "muster")

    def _encoded(self, content: object) -> bytes:
        if isinstance(content, str):
            return self._masker.text(content).encode()
        return msgspec.json.format(msgspec.json.encode(self._masker.value(msgspec.to_builtins(content))))

    def _ask(self, question: Ask[A]) -> A | None:
        """None also if the controller does not answer, which is waited for only once."""
        if self._silence is None:
            try:
                return self._client.ask(question)
            except NoController as silence:
                self._silence = silence
        return None

    def _read_status(self) -> Status:
        answer, client = self._ask(AskStatus()), self._client
        status = answer.status if answer else client.record.final
        if status is None:
            status = client.last_status(self._silence or client.killed())
        self._status = status
        if self._shows_output:
            return status
        return replace(status, faults=tuple(replace(fault, log=()) for fault in status.faults))

    def _stacks(self) -> str:
        if not self._client.running:
            raise DeploymentError("it does not run")
        processes: dict[str, dict[int, str]] = defaultdict(dict)
        if (status := self._status) is None:
            processes[self._client.record.host][self._client.record.pid] = "the controller"
        else:
            named = [("the controller", status.controller), *(("a front", each) for each in status.fronts)]
            for name, each in (*named, *((f"rank {rank.rank}", rank) for rank in status.ranks)):
                if each is not None and each.pid is not None:
                    processes[each.node].setdefault(each.pid, name)
        calls = {node: partial(stacks_of, list(pids)) for node, pids in processes.items() if node in self._nodes}
        answers, parts = ask(self._reach, calls, _STACKS_S), []
        for node, names in processes.items():
            found = answers.get(node, DeploymentError("its node was not asked; give --address"))
            for pid, name in names.items():
                stack = f"  {found}" if isinstance(found, MusterError) else found[pid] or "  It cannot be read."
                parts.append(f"{name}, pid {pid} on {node}:\n{stack}\n")
        return "\n".join(parts)

    def _settings(self) -> list[dict[str, object]]:
        """Of each revision. Its content is left out, as a chat template may hold a system prompt."""
        progress = self._ask(AskProgress())
        if progress is None and not self._client.record.detached:
            raise DeploymentError("an attached deployment does not store them")
        revisions = []
        for revision in (progress.spec if progress else spec_of(self._client.record)).revisions:
            settings, words = revision.settings, list(revision.settings.workload.engine_args)
            if revision.program is not None:
                words = [word.decode(errors="replace") for word in revision.program.command]
            arguments = " ".join(words) if self._with_output or not words else _LEFT_OUT
            settings = replace(settings, workload=replace(settings.workload, engine_args=()))
            revisions.append({"revision": revision.number, "settings": settings, "arguments": arguments})
        return revisions

    def _plan(self) -> object:
        if (access := self._ask(AskAccess())) is None:
            raise self._silence or DeploymentError("it has ended; status.json has where its ranks were")
        return access.plan

    def _log(self) -> str:
        """Without the request log."""
        pages = [self._registry.kept_lines(self._client.record)] if self._silence else self._client.lines(follow=False)
        lines = [line for lines in pages for line in lines if not line.request]
        return "".join(line.shown() for line in lines if self._shows_output or _is_ours(line))


def _is_ours(line: LogLine) -> bool:
    """muster quotes a process's last lines indented. It indents the lines of a stack too, which hold no value."""
    return line.rank is None and (not line.text.startswith(" ") or line.text.startswith('  File "'))
