"""An all-reduce over the nodes, and the search for the node or link that makes it fail."""

from collections.abc import Iterator, Sequence

from muster.configs.wording import counted, listed
from muster.diagnostics.fabric.rounds import Group, narrow
from muster.diagnostics.fabric.session import Devices, Session
from muster.diagnostics.fabric.task import GPU_STAGES, RankResult
from muster.diagnostics.reach import Answers
from muster.diagnostics.report import AllReduceTime, Collective, Finding, Matmul, error, passed, warning
from muster.errors import MusterError

# As shares of the time that a probe gets. NCCL's first collective waits for CUDA to start and its channels to connect.
_PATIENCE = {"gloo": 0.5, "nccl": 3.0}

_FIXES = {
    "gloo": "check GLOO_SOCKET_IFNAME there, and that the address it names can be reached on all ports",
    "nccl": "check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and /dev/shm there; "
    "if NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 mends it, the fault is in InfiniBand or between the GPUs",
}


class AllReduce:
    """Over NCCL if the `devices` are GPUs, else over gloo."""

    def __init__(self, session: Session, devices: Devices, timeout_s: float) -> None:
        self._session, self._devices = session, devices
        self._on_gpus = any(device is not None for ranks in devices.values() for device in ranks)
        self._backend = "nccl" if self._on_gpus else "gloo"
        self._timeout_s = timeout_s * _PATIENCE[self._backend]
        self.collectives: list[Collective] = []
        self.matmuls: list[Matmul] = []
        self.times: list[AllReduceTime] = []
        self.transports: dict[str, set[str]] = {}  # by node

    def run(self, *, measure: bool, all_pairs: bool = False) -> Iterator[Finding]:
        nodes = tuple(self._devices)
        answers = self._session.run_tasks([nodes], self._devices, self._timeout_s, measure=measure)
        whole = self._record(nodes, answers)
        gpu_faults = list(self._check_gpus(answers, measure))
        yield from gpu_faults
        if whole.error is None:
            ranks = f"{counted(whole.ranks, 'rank')} on {counted(len(nodes), 'node')}"
            over = f"{self._backend} ({', '.join(whole.transports)})" if whole.transports else self._backend
            yield passed(None, "collective", f"{ranks} summed rightly over {over}")
            yield from self._compare() if measure and self._on_gpus else ()
        elif all(finding.level == "ok" for finding in gpu_faults):
            yield from map(self._blame, narrow(nodes, self._round, all_pairs=all_pairs))

    def _compare(self) -> Iterator[Finding]:
        """In a task of its own, so that a symmetric method that hangs spoils no other result."""
        groups = [(node,) for node, ranks in self._devices.items() if len(ranks) > 1]
        for node, answer in self._session.run_tasks(groups, self._devices, self._timeout_s, compare=True).items():
            if isinstance(answer, MusterError) or any(rank.error for rank in answer):
                cause = answer if isinstance(answer, MusterError) else next(rank.error for rank in answer if rank.error)
                yield warning(node, "symmetric", f"trying symmetric memory failed: {cause}", "give --all-reduce nccl")
            elif reason := answer[0].unavailable:
                yield passed(node, "symmetric", f"all-reduces will stay with NCCL: {reason}")
            else:
                times = answer[0].times
                self.times += [AllReduceTime(node=node, method=name, bytes=size, us=us) for name, size, us in times]

    def _round(self, groups: Sequence[Group]) -> list[bool]:
        answers = self._session.run_tasks(groups, self._devices, self._timeout_s)
        return [self._record(group, answers).error is None for group in groups]

    def _record(self, group: Group, answers: Answers[list[RankResult]]) -> Collective:
        errors, results = [], []
        for node in group:
            where = f"on {node}, " if len(group) > 1 else ""
            if isinstance(answer := answers.get(node, []), MusterError):
                errors.append(f"{where}its tester failed: {answer}")
            else:
                results += answer
                errors += [f"{where}while {each.stage}: {each.error}" for each in answer if each.error]
                self.transports.setdefault(node, set()).update(name for each in answer for name in each.transports)
        speeds = [result.gbyte_per_s for result in results if result.gbyte_per_s is not None]
        self.collectives.append(
            Collective(
                backend="nccl" if self._on_gpus else "gloo",
                nodes=group,
                ranks=sum(len(self._devices[node]) for node in group),
                error=min(errors, key=lambda text: "no end after" in text, default=None),  # a cause before a wait
                transports=tuple(sorted({name for result in results for name in result.transports})),
                gbyte_per_s=min(speeds, default=None),
            )
        )
        return self.collectives[-1]

    def _check_gpus(self, answers: Answers[list[RankResult]], measure: bool) -> Iterator[Finding]:
        for node, answer in answers.items():
            if isinstance(answer, MusterError) or not self._on_gpus:
                continue
            own = [
                Matmul(node=node, device=str(device), tflops=result.tflops, error=_gpu_error(result))
                for device, result in zip(self._devices[node], answer, strict=True)
            ]
            self.matmuls += own
            for matmul in own:
                if matmul.error:
                    fix = "look for Xid in dmesg, and keep it out of plans with --exclude NODE:GPU"
                    yield error(node, "matmul", f"GPU {matmul.device} failed while {matmul.error}", fix)
            if measure and all(matmul.tflops is not None for matmul in own):
                yield passed(node, "matmul", f"{counted(len(own), 'GPU')} multiplied matrices rightly")

    def _blame(self, group: Group) -> Finding:
        failures = [each for each in self.collectives if each.error and set(group) <= set(each.nodes)]
        smallest = min(failures, key=lambda each: len(each.nodes))
        if len(group) == 1:
            where = f"on {group[0]} alone" if len(smallest.nodes) == 1 else f"whenever {group[0]} takes part"
        elif len(group) == 2:
            where = f"between {group[0]} and {group[1]}"
        else:
            where = f"among {listed(group)}, though no pair that was tried fails"
        message = f"an all-reduce over {self._backend} fails {where}: {smallest.error}"
        return error(group[0] if len(group) <= 2 else None, "collective", message, _FIXES[self._backend])


def _gpu_error(result: RankResult) -> str | None:
    return f"{result.stage}: {result.error}" if result.error and result.stage in GPU_STAGES else None
