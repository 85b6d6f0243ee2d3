import inspect
import json

import pytest

import muster
from muster.launcher.api.keywords import LaunchKeywords, PlanKeywords, SamplingKeywords
from muster.launcher.cli import launch, plan
from tests.support import commands

COMMAND_LINE_ONLY = {"model", "node_rank", "dist_init_addr"}


# As the first release had them. A later one may add to these, and must take nothing away.
ATTRIBUTES = {
    "Plan": "tp pp dp device ranks warnings choice precision context_length kv_tokens",
    "RankPlan": "rank dp_rank pp_rank tp_rank node node_rank local_rank gpu_id gpu_device numa_node layers "
    "weight_bytes kv_bytes_per_token kv_tokens",
    "Deployment": "name url plan status generate stream wait close __enter__ __exit__",
    "Completion": "text token_ids finish_reason",
    "Status": "schema name model state detail restarts running waiting replicas ranks faults events",
    "RankStatus": "rank dp_rank pp_rank tp_rank node node_rank local_rank gpu_id layers state pid",
    "Report": "schema nodes network findings ok",
    "Finding": "level node check message fix",
}
SAMPLING = "max_tokens temperature top_p top_k seed stop stop_token_ids ignore_eos"
PARAMETERS = {
    "plan": "model config keywords",
    "launch": "model config keywords",
    "connect": "name address force",
    "check_env": "address network all_pairs nic timeout",
}


def test_the_public_names_are_these():
    errors = {f"{kind}Error" for kind in ("Muster", "Config", "Model", "Plan", "Cluster", "Deployment", "Request")}
    assert set(muster.__all__) == {*PARAMETERS, *ATTRIBUTES, *errors, "__version__"}
    assert all(issubclass(getattr(muster, name), muster.MusterError) for name in errors)
    for name, attributes in ATTRIBUTES.items():
        kind = getattr(muster, name)
        assert set(attributes.split()) <= {*dir(kind), *kind.__annotations__}, name
    for name, parameters in PARAMETERS.items():
        assert list(inspect.signature(getattr(muster, name)).parameters) == parameters.split()
    penalties = {f"{kind}_penalty" for kind in ("presence", "frequency", "repetition")}
    assert {*SAMPLING.split(), *penalties} <= SamplingKeywords.__optional_keys__


@pytest.mark.parametrize(("keywords", "command"), [(PlanKeywords, plan.plan), (LaunchKeywords, launch.launch)])
def test_every_flag_is_a_typed_keyword(keywords, command):
    shown = {option.name for option in command.params if not getattr(option, "hidden", True)}
    flags = {name.removeprefix("setting_") for name in shown if name.startswith("setting_")}
    assert keywords.__optional_keys__ == flags - COMMAND_LINE_ONLY | {"engine_args"}  # the words after --


def test_plan_equals_the_command(tmp_path):
    (tmp_path / "settings.yaml").write_text("tp-size: 4\npp: 2\nport: 1234\n")
    planned = muster.plan("deepseek-v3.2", config=tmp_path / "settings.yaml", tp=8, nnodes=2, gpus_per_node=8)
    done = commands.muster("plan", "deepseek-v3.2", "--tp", 8, "--pp", 2, "--nnodes", 2, "--gpus-per-node", 8, "--json")
    expected = [(rank["node"], rank["gpu_id"], tuple(rank["layers"])) for rank in json.loads(done.stdout)["ranks"]]
    assert [(rank.node, rank.gpu_id, rank.layers) for rank in planned.ranks] == expected and len(expected) == 16
    assert (planned.tp, planned.pp, planned.dp) == (8, 2, 1)


def test_mistakes_raise_our_errors():
    with pytest.raises(muster.PlanError, match="16"):
        muster.plan(tp=16, gpus_per_node=8)
    with pytest.raises(muster.ConfigError, match="nnodes"):
        muster.plan(n_nodes=2)
    with pytest.raises(muster.ConfigError, match="does not take gpu"):
        muster.launch("demo", gpu="h100")
    with pytest.raises(muster.ModelError, match="no folder"):
        muster.launch("/no/such/folder")
    with pytest.raises(muster.ConfigError, match="timeout must be from 1"):
        muster.check_env(timeout=0)
