"""A seed's edits and faults. `python -m tests.simulation.schedules FIRST [COUNT]` runs seeds, and prints one's log."""

import asyncio
import contextlib
import functools
import sys

from muster.configs.options import with_values
from muster.launcher.controller.phases import ReplicaPhase
from muster.protocol.directives import CheckFolder, Mode
from muster.protocol.edits import Drain, Maintain, Rollback, Scale, Update, Upgrade
from tests.simulation.nodes import BROKEN, FILE
from tests.simulation.world import LAUNCHER, World

_SETTLE_S = 1500  # the longest back-off, twice, and a takeover
_ASK_AGAIN_S = 0.25


class Operator:
    """Makes edits as the commands and the HTTP routes do, and causes faults."""

    def __init__(self, world):
        self.world, self.random = world, world.random
        self.waiting, self.repairs, self.edits = set(), [], {}
        self.told = {}  # by an edit's id: its error, or None

    @property
    def spec(self):
        return self.world.running[-1].controller.spec

    async def until(self, condition, limit_s, what):
        deadline = self.world.loop.now + limit_s
        while not condition():
            assert self.world.loop.now < deadline, (
                f"after {limit_s} s, still waiting for {what() if callable(what) else what}"
            )
            await asyncio.sleep(0.5)

    async def start(self, **settings):
        self.world.launch(**settings)
        await self.until(
            lambda: self.world.running and self.world.running[0].controller.state.has_served, 30, "a start"
        )

    # Edits.

    def edit(self, kind, **fields):
        edit = kind(id=f"edit {len(self.edits)}", **fields)
        self.edits[edit.id] = edit
        self.waiting.add(edit.id)
        self.world.note(
            f"{edit.id}: {kind.__name__} { {name: fields[name] for name in fields if name != 'settings'}!s:.90}"
        )
        fronts = [each for each in self.world.fronts if each.is_alive and not each.is_retired]
        if kind is Maintain and fronts and self.random.random() < 0.5:
            self.world.loop.create_task(self._through(self.random.choice(fronts), edit))
        else:
            self.world.loop.create_task(self._command(edit)).add_done_callback(
                lambda task: task.cancelled() or task.result()
            )
        return edit

    def update(self, *, new_model=False, replicas=None, **values):
        wanted = self.spec.wanted
        content = self.world.new_model() if new_model else wanted.content
        return self.edit(Update, settings=with_values(wanted.settings, values), content=content, replicas=replicas)

    async def _through(self, front, edit):
        def on_outcome(error):
            self._conclude(edit, error)
            if error is not None and "cannot be written" in error.message and edit.id not in self.world.begun:
                self.world.refused.add(edit.id)

        front.offer(edit, on_outcome)
        while edit.id in self.waiting and front.is_alive:
            await asyncio.sleep(1)
        self.waiting.discard(edit.id)

    async def _command(self, edit):
        """It asks whichever controller its record names, and never goes back to an earlier one."""
        world, term = self.world, -1
        while True:
            running = [each for each in world.running if each.controller.state.term >= term]
            if running and (term >= 0 or self.random.random() < 0.7):
                running = running[-1:]
            if running:
                process, editor = running[0], running[0].controller.editor
                term = process.controller.state.term
                is_taken = edit.id in world.promised
                outcome = editor.outcome(edit.id) if is_taken else process.context.run(_offer, editor, edit)
                if outcome and not (world.is_flaky and self.random.random() < 0.3) and self._hear(edit, outcome, term):
                    return
            await asyncio.sleep(_ASK_AGAIN_S)

    def _hear(self, edit, outcome, term):
        """Whether that is the last word."""
        if outcome.refusal is not None:
            self.world.refused.add(edit.id)
            self._conclude(edit, outcome.refusal)
        elif outcome.change is not None:
            if not isinstance(edit, Drain):
                self.world.promised[edit.id] = term, outcome.change
            if outcome.change.concluded:
                self._conclude(edit, outcome.change.error)
        return edit.id not in self.waiting

    def _conclude(self, edit, error):
        self.world.note(f"{edit.id}: {error.message if error else 'done'}")
        self.told[edit.id] = error
        self.waiting.discard(edit.id)

    def random_edit(self):
        world, rng, width = self.world, self.random, len(self.edits) + 1
        if not world.running:
            return
        match rng.choice(
            [
                "scale",
                "flags",
                "model",
                "broken",
                "front",
                "rollback",
                "weights",
                "weights",
                "sleep",
                "drain",
                "upgrade",
            ]
        ):
            case "scale":
                self.edit(Scale, replicas=rng.randint(1, 3))
            case "flags":
                self.update(max_running_requests=width, replicas=rng.choice([None, None, 2]))
            case "model":
                self.update(new_model=True, max_running_requests=width)
            case "broken":
                self.update(max_running_requests=BROKEN + width)
            case "front":
                self.update(max_body_bytes=1000 * width)
            case "upgrade":
                world.installed = dict.fromkeys(world.installed, version := f"0.2.{width}")
                self.edit(Upgrade, version=version)
            case "rollback":
                self.edit(Rollback)
            case "weights":
                self.edit(Maintain, weight_op=CheckFolder(world.new_folder() if rng.random() < 0.85 else "/missing"))
            case "sleep" if self.spec.mode.is_asleep:
                self.edit(Maintain, weights="device", cache=True)
            case "sleep":
                self.edit(Maintain, weights="host", cache=False)
            case "drain":
                node = rng.choice(world.nodes)
                self.edit(Drain, node=node, drained=node not in world.marks)

    # Faults. One that lasts returns its repair.

    def kill_controller(self):
        for process in self.world.running[-1:]:
            process.kill()

    def kill_rank(self):
        self._pick(self.world.live_ranks, lambda rank: rank.end(-9))

    def kill_front(self):
        self._pick([each for each in self.world.fronts if each.is_alive], lambda front: front.end(-9))

    def restart_agent(self):
        self._pick([each for each in self.world.agents.values() if each.is_alive], lambda agent: agent.restart())

    def kill_watchdog(self):
        self._pick(
            [each for each in self.world.agents.values() if each.is_alive and each.key in self.world.nodes],
            lambda agent: agent.die(),
        )

    def fill_disk(self):
        disk = self.world.disks[self._controllers_node()]
        disk.is_full = True
        return functools.partial(setattr, disk, "is_full", False)

    def lose_record(self):
        if self.world.running and not any(disk.is_full for disk in self.world.disks.values()):
            self.world.disks[self._controllers_node()].record = None

    def overwrite_folder(self):
        world = self.world
        folder = self.random.choice(list(world.folders)[-2:])
        before, world.folders[folder] = (
            world.folders[folder],
            self.random.choice([None, f"weights {next(world.numbers)}"]),
        )
        self.kill_rank()
        return functools.partial(world.folders.__setitem__, folder, before or "again")

    def stop_head(self):
        self.world.is_head_down = True
        return functools.partial(setattr, self.world, "is_head_down", False)

    def be_flaky(self):
        self.world.is_flaky = True
        return functools.partial(setattr, self.world, "is_flaky", False)

    def cut(self, node=None):
        node = node or self.random.choice([self._controllers_node(), self.random.choice(self.world.nodes)])
        if node not in self.world.nodes:
            return None
        self.world.away.add(node)
        self.world.note(f"{node} is away")
        return functools.partial(self.world.away.discard, node)

    def crash(self, node=None):
        world = self.world
        node = node or self.random.choice(world.nodes)
        if node in world.away or not world.store:
            return None
        mend = self.cut(node)
        for agent in list(world.agents.values()):
            if agent.node == node:
                agent.die()
        world.members = {id: name for id, name in world.members.items() if name != node}

        def reboot():
            mend()
            world.members[f"{node}/{next(world.numbers)}"] = node

        return reboot

    def lend_gpus(self):
        """Somebody else takes those that are free."""
        world = self.world
        busy = {rank.gpu for rank in world.live_ranks}
        if len(world.running) == 1 and not world.away:
            world.others |= set(world.gpus) - world.reserved - busy
        return world.others.clear

    def random_fault(self):
        kinds = [self.kill_controller] * 3 + [self.fill_disk] * 2
        kinds += [self.kill_rank, self.kill_front, self.restart_agent, self.lose_record, self.overwrite_folder]
        if not self.world.is_private:
            kinds += [self.cut, self.cut, self.be_flaky, self.be_flaky, self.crash]
            kinds += [self.stop_head, self.kill_watchdog, self.lend_gpus]
        fault, lasting_s = self.random.choice(kinds), self.random.choice([1, 1, 3, 3, 3, 14, 14, 14, 45])
        strike = functools.partial(self.cause, fault, lasting_s)
        if self.random.random() < 0.6:
            self.world.fuses.append([self.random.randint(1, 10), strike])
        else:
            self.world.later(self.random.uniform(0, 2), strike)

    def cause(self, fault, lasting_s):
        self.world.note(f"fault: {fault.__name__} for {lasting_s} s")
        if repair := fault():
            self.repairs.append(repair)
            self.world.later(lasting_s, self._repair, repair)

    def _repair(self, repair):
        repair()
        self.repairs.remove(repair)

    def _pick(self, among, act):
        if among:
            act(self.random.choice(among))

    def _controllers_node(self):
        return self.world.running[-1].hostname if self.world.running else LAUNCHER

    # The end.

    async def settle(self):
        world = self.world
        await self.until(lambda: not self.repairs, 100, "the faults' end")
        world.fuses.clear()
        await self.until(self._is_settled, _SETTLE_S, self._unsettled)
        self._check_last_word()

    def _is_settled(self):
        return self._unsettled() is None

    def _unsettled(self):
        """Why the deployment is not as its spec says. It also undoes what would keep it from that."""
        world = self.world
        if len(world.running) != 1 or self.repairs:
            return f"one controller, of {len(world.running)}"
        controller, spec = world.running[0].controller, self.spec
        for revision in spec.revisions:
            weights = spec.weights_of(revision)
            if FILE in weights.files:
                world.folders[weights.folder or revision.content.source.folder] = weights.files[FILE]
        if self.waiting or spec.open_changes or spec.maintenance or not controller.recorder.is_current:
            return f"the end of {sorted(self.waiting)}, {spec.open_changes}"
        if spec.mode != Mode():
            self.edit(Maintain, weights="device", cache=True)
            return "the waking"
        replicas, ranks, weights = controller.state.replicas, world.live_ranks, spec.weights_of(spec.wanted)
        on_marked = [each for each in replicas if not world.marks.isdisjoint(each.placement.sites)]
        if world.marks and (on_marked or len(replicas) < spec.target.all_replicas) and controller.status.obstacle():
            self.edit(Drain, node=min(world.marks), drained=False)
            return "an undrain"
        wanted = [(spec.target.revision, ReplicaPhase.SERVING, None)] * spec.target.all_replicas
        if [(each.revision, each.phase, each.leaving_since) for each in replicas] != wanted or on_marked:
            return f"{wanted}, with {[(each.id, each.revision, each.phase) for each in replicas]}"
        if [(rank.content, rank.is_open) for rank in ranks] != [(weights.files[FILE], True)] * len(wanted):
            return f"ranks that hold {weights}, not {[(rank.name, rank.content, rank.held) for rank in ranks]}"
        if not world.is_private and not world.reserved >= {rank.gpu for rank in ranks}:
            return "the reservations"
        fronts = [front for front in world.fronts if front.is_alive]
        routed = [sorted(route.inbox.url for route in front.table.routes) for front in fronts]
        if routed != [sorted(rank.inbox.url for rank in ranks)] or fronts[0].table.pause:
            return f"a front with these ranks in its table, not {routed}"
        if world.disks[world.running[0].hostname].record is None:
            return "the record"
        return None if controller.status.condition == "serving" else controller.status.detail()

    def _check_last_word(self):
        """What serves is what the last edit of its kind asked for, of those that were told that they had succeeded."""
        spec = self.spec
        weights = [(change, edit) for change in spec.changes if not change.error and (edit := self.edits[change.id])]
        weights = [edit for _, edit in weights if isinstance(edit, Update | Rollback) or getattr(edit, "weight_op", 0)]
        if weights and isinstance(weights[-1], Maintain):
            assert spec.weights_of(spec.wanted).folder == weights[-1].weight_op.folder
        for id, error in self.told.items():
            if error is None and not isinstance(self.edits[id], Drain):
                assert spec.change(id) is not None and spec.change(id).error is None, f"{id} has been undone"

    async def stop(self):
        world = self.world
        process = world.running[0]
        process.context.run(process.controller.stop, drain=True)
        await self.until(lambda: not process.is_alive, 120, "the end")
        assert not world.live_ranks and not any(front.is_alive for front in world.fronts)
        assert world.disks[process.hostname].read().final.state == "stopped"


def _offer(editor, edit):
    outcome = editor.offer(edit)
    editor.take_next()
    return outcome


async def _schedule(world):
    operator, rng = Operator(world), world.random
    scaling = {"min_replicas": 0, "max_replicas": 2, "scale_down_delay": 3} if rng.random() < 0.1 else {}
    await operator.start(dp=rng.randint(1, 2), **scaling)
    for _ in range(rng.randint(1, 3)):
        for front in [each for each in world.fronts if each.is_alive]:
            front.open(rng.choice([2, 5, 12]))
        for _ in range(rng.choice([0, 1, 1, 2])):
            operator.random_fault()
        operator.random_edit()
        await asyncio.sleep(rng.choice([0.01, 0.5, 2.5]))
    await asyncio.sleep(2)
    await operator.settle()
    if rng.random() < 0.1:
        await operator.stop()


@contextlib.contextmanager
def logged(world, what):
    try:
        yield
    except AssertionError as error:
        error.add_note("\n".join([f"{what}; its last events:", *world.log[-60:]]))
        raise


def run(seed):
    """Returns its log."""
    world = World(seed, nodes=(1, 2, 2, 3)[seed % 4], gpus=(3, 1, 2, 1)[seed % 4])
    with logged(world, f"seed {seed}"):
        world.loop.run(_schedule(world))
    return world.log


def main(run):
    first, *count = map(int, sys.argv[1:])
    if count:
        for seed in range(first, first + count[0]):
            run(seed)
    else:
        print(*run(first), sep="\n")


if __name__ == "__main__":
    main(run)
