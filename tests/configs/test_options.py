import re
from pathlib import Path

import pytest

from muster.configs.documents import MAX_BYTES
from muster.configs.foreign_flags import RULES
from muster.configs.options import OPTIONS, load_settings, read_options
from muster.configs.settings import Settings
from muster.errors import ConfigError

EXPECTED = {"model": "no", "tp": 8, "pp": "auto", "gpu_memory_utilization": 0.9, "disable_cuda_graph": True}
NEXTN = {"speculative_algorithm": "nextn", "speculative_num_steps": 2}
SPELLINGS = [
    "model: no\ntp: 8\npp: auto\ngpu_memory_utilization: 0.9\ndisable_cuda_graph: true\n",
    "# é\n---\nmodel-path: 'no'\ntp-size: '8'  # eight\npp_size: AUTO\nmem-fraction-static: .9\nenforce-eager: yes\n",
    "model: no\ntensor_parallel_size: 08\n--pp: auto\ngpu-memory-utilization: 9e-1\nenforce_eager: True\nport:\n---\n",
    '{\n\t"model": "no",\n\t"tp_size": 8.0, "pp": "auto", "mem_fraction_static": "0.9", "enforce-eager": true\n}',
    '{ // "why"\n"model": "no", "tp": 8, "pp": "auto", // so\n"mem-fraction-static": 0.9, "enforce-eager": true}',
    '# JSON with a comment\n{"model": "no", "tp": 8, "pp": "auto", "mem-fraction-static": 0.9, "enforce-eager": 1,}',
]
ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)


@pytest.fixture
def config(tmp_path):
    def write(data):
        (tmp_path / "my.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "my.yaml"

    return write


@pytest.mark.parametrize("text", SPELLINGS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_way_to_save_a_config_reads_the_same(config, text, encoding, newline):
    settings = load_settings({}, config(text.replace("\n", newline).encode(encoding)))
    assert settings == load_settings(EXPECTED)
    assert (settings.model.model, settings.layout.tp, settings.engine.disable_cuda_graph) == ("no", 8, True)


def test_slashes_in_a_value_are_no_comment(config):
    for text in ('{"address": "ray://a:1"} // why', "{address: ray://a:1}", "address: ray://a:1"):
        assert load_settings({}, config(text)).cluster.address == "ray://a:1"


def test_an_empty_file_sets_nothing(config):
    assert load_settings({}, config("# nothing yet\n")) == Settings()


def test_every_setting_takes_its_own_default_under_every_spelling():
    for field in OPTIONS:
        assert field.description
        for spelling in field.spellings:
            assert load_settings({spelling: field.default}) == Settings()
        with pytest.raises(ConfigError, match="must be"):
            load_settings({field.name: {"a": 1}})


def test_options_override_the_file_and_none_does_not(config):
    path = config("tp: 2\npp: 3\nexclude: [a, b]\ncluster: lab.yaml")
    settings = load_settings({"tp-size": 4, "pp": None, "exclude": ["c"], "address": "auto"}, path)
    assert (settings.layout.tp, settings.layout.pp, settings.layout.exclude) == (4, 3, ("c",))
    assert settings.inventory.cluster is None


@pytest.mark.parametrize("value", ["20,21,20", " 20, 21 ,20", [20, 21, 20], ("20", "21,20")])
def test_a_list_of_layers_also_sets_pp(value):
    layout = load_settings({"pp_layers": value}).layout
    assert (layout.pp_layers, layout.pp) == ((20, 21, 20), 3)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        *[(f"tool-call-parser: {name}", {"tool_call_parser": "qwen"}) for name in ("hermes", "qwen25", "qwen")],
        *[(f"tool-call-parser: {name}", {"tool_call_parser": "glm"}) for name in ("glm45", "glm47")],
        ("tool-call-parser: llama3_json", {"tool_call_parser": "llama3"}),
        ("tool-call-parser: deepseek_v32", {"tool_call_parser": "deepseekv32"}),
        *[
            (f"reasoning-parser: {name}", {"reasoning_parser": "think"})
            for name in ("qwen3", "glm45", "deepseek_r1", "deepseek-r1", "deepseek-v3", "deepseek_v3")
        ],
        ("max-model-len: 32k", {"context_length": 32_000}),
        ("max-model-len: 32K", {"context_length": 32_768}),
        ("max-model-len: -1", {}),
        ("max-num-batched-tokens: 25.6k", {"chunked_prefill_size": 25_600}),
        ("max-total-tokens: 1M", {"max_total_tokens": 2**20}),
        ("served-model-name: [a, b]", {"served_model_name": "a", "served_model_aliases": ("b",)}),
        ("enable-prefix-caching: false", {"disable_prefix_cache": True}),
        ("enable-prefix-caching: false\ndisable-radix-cache: true", {"disable_prefix_cache": True}),
        ("speculative-algorithm: EAGLE\nspeculative-num-draft-tokens: 3\nspeculative-eagle-topk: 1", NEXTN),
        ("speculative-algo: NEXTN\nspeculative-num-steps: 2\nspeculative-num-draft-tokens: 3", NEXTN),
        ("""speculative-config: '{"method": "dspark", "num_speculative_tokens": 2}'""", NEXTN),
        ("attention-backend: dsv4", {"attention_backend": "auto"}),
        ("""speculative-config: '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""", NEXTN),
        ("speculative-config.method: mtp\nspeculative-config.num_speculative_tokens: 2", NEXTN),
        (
            "speculative_config: {method: ngram, prompt_lookup_max: 4}",
            {"speculative_algorithm": "ngram", "speculative_ngram_max": 4},
        ),
        ("attention-backend: nsa", {"attention_backend": "auto"}),
    ],
)
def test_the_peers_values(config, text, values):
    assert read_options({}, config(text)) == values


def hint_for(key):
    with pytest.raises(ConfigError, match="unknown") as refusal:
        load_settings({key: True})
    return next(iter(re.findall(r"did you mean '(.*)'", str(refusal.value))), None)


def test_no_hint_leads_to_a_refusal_or_an_opposite():
    assert hint_for("enable-prefix-cache") == "enable-prefix-caching"
    assert hint_for("disable-prefix-caching") == "disable-prefix-cache"
    assert hint_for("--enable-metric") == "--enable-metrics"
    for opposite in ("enable-cuda-graph", "enable-radix-cache", "min-restarts", "preflight"):
        assert hint_for(opposite) in (None, "enable-prefix-caching")
    assert {hint_for(f"{flag}x") for flag, rule in RULES.items() if rule.is_refused} == {None}


def test_a_path_serves_as_text():
    assert load_settings({"model": Path("/models/a")}).model.model == "/models/a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp_sise: 2", "unknown key 'tp_sise'; did you mean 'tp_size'"),
        ("tp-sise: 2", "unknown key 'tp-sise'; did you mean 'tp-size'"),
        ("tp: 2\npp: 1\ntp: 2", "line 3: the key 'tp' is repeated"),
        ('{"tp": 2, "tp": 4}', "the key 'tp' is repeated"),
        ("tp_size: 2\ntp-size: 2", "tp-size repeats tp_size"),
        ("tp: 2\ntensor-parallel-size: 4", "tensor-parallel-size repeats tp"),
        ("tp: 2.5", "tp must be a whole number .* or 'auto', not '2.5'"),
        ("tp: 0", r"tp must be a whole number \(at least 1\)"),
        ("tp: true", "tp must be a whole number"),
        ("tp: [2]", "tp must be a whole number"),
        ("port: 70000", "at most 65535"),
        ("dtype: half", "dtype must be .*'bfloat16'"),
        ("mem-fraction-static: nan", "must be a number"),
        ("enforce-eager: maybe", "true or false"),
        ("enable_eplb: true", "enable_eplb: experts are not moved"),
        ("speculative-num-steps: 3\nspeculative-num-draft-tokens: 8", "draft-tokens disagrees with speculative-num"),
        ("speculative-num-draft-tokens: 1", "from 2 to 17, not '1'"),
        ("speculative-eagle-topk: 4", "a chain, not a tree"),
        ("speculative-config: {method: eagle3, model: a/b}", "a separate draft model is not supported"),
        ("speculative-config: {method: mtp, enforce_eager: true}", "'enforce-eager' is not supported"),
        ("speculative-config: '{method'", "it is a JSON object"),
        ("nodes: [{gpus: 8}]", "a cluster file goes to --cluster"),
        ("- tp: 2", "expected settings as keys and values"),
        ("tp: 2\n---\ntp: 4", "2 YAML documents"),
        ("tp: 2\n\tpp: 2", "line 2: not valid YAML.*spaces, not tabs"),
        ("```yaml\ntp: 2\n```", "remove the ``` lines"),
        ("tp:\xa02\npp: 2", "no-break spaces"),
        ("tp: \x01", "control characters"),
        ("? [a]\n: 1", "a key must be a word"),
        ("tp: &a [*a]", "no finished anchor"),
        ("tp: !!python/object/apply:os.getpid []", "tp must be a whole number"),
        (b"tp: 2\nmodel: caf\xe9", "line 2 is not UTF-8"),
        pytest.param("tp: " + "9" * 5000, "tp must be a whole number", id="digits"),
        pytest.param("#" * (MAX_BYTES + 1), "limit of 2 MiB", id="size"),
        pytest.param("tp: " + "[" * 100_000, "nested more than 16 deep", id="yaml depth"),
        pytest.param("[" * 100_000 + "]" * 100_000, "nested more than 16 deep", id="json depth"),
        pytest.param("[" * 20 + "]" * 20, "nested more than 16 deep", id="json depth 20"),
        pytest.param(ALIAS_BOMB, "more than 250,000 values", id="aliases"),
    ],
)
def test_mistakes_are_refused_with_file_and_key(config, text, message):
    with pytest.raises(ConfigError, match=rf"my\.yaml: .*{message}") as refusal:
        load_settings({}, config(text))
    assert len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    ("text", "flags", "sizes"),
    [
        ("enable-dp-attention: true", {"tp": 8, "dp": 4}, (8, 4, 1, 1, 64)),
        ("enable-dp-attention: true", {"tp": 8, "dp": 4, "enable_dp_attention": False}, (8, 1, 1, 4, 64)),
        ("enable-dp-attention: true\nenable-ep-moe: true", {"tp": 8, "dp": 4}, (8, 4, 8, 1, 64)),
        ("data-parallel-size: 4", {"tp": 2, "enable_expert_parallel": True}, (8, 4, 8, 1, 256)),
        ("enable-expert-parallel: true", {"tp": 8}, (8, 1, 8, 1, 64)),
        ("attn-dp-size: 4\nep-size: 2", {"tp": 8, "dp": 3}, (8, 4, 2, 3, 64)),
    ],
)
def test_the_peers_switches_give_dp_the_meaning_that_it_has_there(config, text, flags, sizes):
    settings = load_settings(flags | {"max_num_seqs": 64}, config(text))
    layout = settings.layout
    assert (layout.tp, layout.attn_dp_size, layout.ep, layout.dp, settings.engine.max_running_requests) == sizes


def test_a_file_that_cannot_be_read(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(ConfigError, match="cannot be read"):
            load_settings({}, path)


def test_an_absurd_rank_count_is_refused():
    with pytest.raises(ConfigError, match="at most 131,072"):
        load_settings({"tp": 1000, "pp": "auto", "dp": 10**9})


@pytest.mark.parametrize("text", ["api-key: [hunter2]", 'api-key: "hunter2', "api-key: *hunter2", "api-key:hunter2\n"])
def test_no_error_shows_the_api_key(config, text):
    with pytest.raises(ConfigError) as refusal:
        load_settings({}, config(text))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("theirs", "ours"), [("auto", "model"), ("vllm", "openai")])
def test_vllms_generation_config_and_sglangs_two_switches_for_graphs(theirs, ours):
    graphs = {"disable-decode-cuda-graph": True, "disable-prefill-cuda-graph": True}
    settings = load_settings({"generation-config": theirs} | graphs)
    assert settings.server.sampling_defaults == ours and settings.engine.disable_cuda_graph
