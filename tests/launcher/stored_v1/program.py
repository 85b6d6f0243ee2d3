"""A program that uses all of the first release's Python API. Never edit this."""

import json
import subprocess
import sys
import threading
import urllib.request

import muster
from muster import ClusterError, ConfigError, DeploymentError, ModelError, MusterError, PlanError, RequestError


def raises(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        assert isinstance(error, MusterError)
        return error
    raise AssertionError(f"{function} raised no {kind.__name__}")


def has(thing, names):
    return all(hasattr(thing, name) for name in names.split())


assert (
    isinstance(muster.__version__, str) and issubclass(ModelError, ConfigError) and issubclass(PlanError, ConfigError)
)
PLACE = "rank dp_rank pp_rank tp_rank node node_rank local_rank gpu_id gpu_device layers weight_bytes"
SHARED = {"dp": 1, "base_gpu_id": 0, "gpu_id_step": 1, "ranks_per_gpu": 1, "exclude": [], "revision": None}
SHARED |= {"load_format": "auto", "kv_cache_dtype": "auto", "gpu_memory_utilization": 0.9, "address": None}
SHARED |= {"cluster_timeout": 120, "context_length": 256, "max_total_tokens": 1024, "dtype": "auto"}

nodes = {"nnodes": 2, "gpus_per_node": 8, "gpu_memory_gib": 80, "cluster": None, "device": "cuda"}
plan = muster.plan("deepseek-v3.2", config=None, tp=8, pp=2, pp_layers=[31, 30], **nodes, **SHARED)
assert isinstance(plan, muster.Plan) and (plan.tp, plan.pp, plan.dp, plan.device) == (8, 2, 1, "cuda")
assert has(plan, "mesh ranks_per_gpu warnings choice precision context_length kv_tokens")
last = plan.ranks[-1]
assert isinstance(last, muster.RankPlan) and has(last, f"{PLACE} numa_node kv_bytes_per_token kv_tokens")
assert (last.rank, last.node_rank, last.gpu_id, last.layers) == (15, 1, 7, (31, 61))
raises(PlanError, muster.plan, "deepseek-v3.2", tp=8, pp=3, **nodes)
raises(ModelError, muster.plan, "/no/such/model")
raises(ConfigError, muster.launch, "demo", tpp=2)
raises(ClusterError, muster.launch, "demo", address="127.0.0.1:1")

report = muster.check_env(None, network=False, all_pairs=False, nic=None, timeout=60)
assert isinstance(report, muster.Report) and (report.schema, len(report.nodes), report.network) == (1, 1, None)
assert report.ok == all(finding.level != "error" for finding in report.findings)
assert isinstance(report.findings[0], muster.Finding) and has(report.findings[0], "level node check message fix")

options = {"name": "old", "nic": None, "skip_preflight": True, "host": "127.0.0.1", "port": 0, "api_key": "sesame"}
options |= {"served_model_name": "tiny", "max_queued_requests": 8, "max_body_bytes": 1 << 20, "chat_template": None}
options |= {"tool_call_parser": "auto", "reasoning_parser": "auto", "max_running_requests": 4}
options |= {"chunked_prefill_size": 128, "disable_cuda_graph": True, "disable_prefix_cache": True}
options |= {"attention_backend": "torch", "prefill_attention_backend": None, "decode_attention_backend": None}
options |= {"max_restarts": 1, "heartbeat_timeout": 5, "step_timeout": 300, "load_timeout": 600}
options |= {"orphan_timeout": 12, "drain_timeout": 60}
with muster.launch("demo", config=None, tp=1, pp=1, device="cpu", **SHARED, **options) as deployment:
    assert isinstance(deployment, muster.Deployment) and (deployment.name, len(deployment.plan.ranks)) == ("old", 1)
    sampling = {"max_tokens": 8, "temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 1, "stop": []}
    sampling |= {"stop_token_ids": [], "ignore_eos": True, "presence_penalty": 0.1, "frequency_penalty": 0.1}
    sampling |= {"repetition_penalty": 1.1}
    whole = deployment.generate([5, 6, 7], **sampling)
    assert isinstance(whole, muster.Completion) and isinstance(whole.text, str)
    assert (len(whole.token_ids), whole.finish_reason) == (8, "length")
    assert deployment.generate([[5, 6, 7], [8]], **sampling)[0] == whole
    pieces = list(deployment.stream([5, 6, 7], **sampling))
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert len(deployment.generate([5], ignore_eos=True).token_ids) == 16
    refusal = raises(RequestError, deployment.generate, [5], temperature=-1)
    assert (refusal.status, refusal.param) == (400, "temperature")

    status = deployment.status()
    assert isinstance(status, muster.Status) and (status.schema, status.model, status.state) == (1, "tiny", "serving")
    assert (status.generated_tokens, status.restarts, status.running, status.waiting) == (48, 0, 0, 0)
    assert has(status, "name detail uptime_s tokens_per_s faults events")
    assert has(status.replicas[0], "dp_rank state restarts requests kv_tokens kv_tokens_used")
    assert isinstance(rank := status.ranks[0], muster.RankStatus) and rank.attention_backend == "torch"
    assert has(rank, f"{PLACE} state pid heartbeat_age_s progress steps graph_steps step_age_s collective")
    assert has(rank, "cpu_percent memory_bytes gpu kv_bytes graph_batch_sizes")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{deployment.url}/health") as health:
        assert json.load(health) == {"state": "serving"}

    stop = threading.Thread(target=subprocess.run, args=([sys.executable, "-m", "muster", "stop", "old"],))
    stop.start()
    deployment.wait()
    deployment.close()
    stop.join()
assert deployment.status().state == "stopped"
raises(DeploymentError, deployment.generate, [5])
print("all as released")
