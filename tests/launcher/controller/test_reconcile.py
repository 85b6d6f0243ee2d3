"""What `reconcile` does with more than one pool. The simulation covers the rest."""

from muster.configs.settings import Settings
from muster.launcher.controller.phases import ReplicaPhase
from muster.launcher.controller.reconcile import Conclude, Grow, Observed, Order, ReplicaView, reconcile
from muster.launcher.controller.state import ReplicaState
from muster.launcher.workloads.base import Policy
from muster.protocol.spec import MAIN, Pool, Revision, Spec, Target


def actions(*roles):
    target = Target(pools={MAIN: Pool(size=1), "prefill": Pool(size=2)})
    spec = Spec(revisions=(Revision(settings=Settings()),), target=target, fallback=target)
    serving = {"revision": 1, "placement": None, "phase": ReplicaPhase.SERVING, "has_served": True}
    seen = [ReplicaView(ReplicaState(id=id, pool=role, **serving), Policy(3)) for id, role in enumerate(roles)]
    return reconcile(spec, Observed(seen), 0)


def test_each_pool_comes_to_its_own_size_and_a_change_settles_when_all_have():
    assert actions(MAIN) == [Grow("prefill", 1, 2)]
    assert actions(MAIN, MAIN, "prefill") == [Order("retire", 1)]
    assert actions("prefill", "prefill") == [Grow(MAIN, 1, 1)]
    assert actions("prefill", MAIN, "prefill") == [Conclude("settle")]
