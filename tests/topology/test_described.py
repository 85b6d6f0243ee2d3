import json

import pytest

from muster.errors import ConfigError
from muster.topology.described import equal_nodes, read_cluster
from tests.support.planning import node

EXPECTED = (node("a", 4, 80, [[0, 1], [2, 3]]), node("007", 4, 80), node("node2", 0))
PLAIN = {
    "nodes": [
        {"name": "a", "gpus": 4, "gpu_memory_gib": 80, "nvlink": [[0, 1], [2, 3]]},
        {"name": "007", "gpus": 4, "gpu_memory_gib": 80.0},
        {"gpus": 0},
    ]
}
BY_HAND = """\
# the lab
nodes:
  - &first
    name: a
    gpus: "4"   # quoted
    gpu-memory-gib: '80'
    nvlink: [[0, 1], ["2", 3]]
  - {<<: *first, name: 007, nvlink: []}
  - gpus: 0
"""


def read(tmp_path, data):
    (tmp_path / "cluster.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_cluster(tmp_path / "cluster.yaml")


@pytest.mark.parametrize("text", [BY_HAND, json.dumps(PLAIN), json.dumps(PLAIN, indent="\t")])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_way_to_save_a_cluster_reads_the_same(tmp_path, text, encoding, newline):
    assert read(tmp_path, text.replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one node"),
        ("nodes: []", "at least one node"),
        ("node: [{gpus: 1}]", "unknown key 'node'; a cluster file has only 'nodes'"),
        ("nodes: [8]", r"nodes\[0\] must be a mapping"),
        ("nodes: [{name: a}]", "gpus is missing"),
        ("nodes: [{gpus: 1}, {gups: 1}]", r"nodes\[1\]: unknown key 'gups'; did you mean 'gpus'"),
        ("nodes: [{gpus: 1, gpu_memory_gb: 80}]", "did you mean 'gpu_memory_gib'"),
        ("nodes: [{gpus: 1, gpus: 2}]", "the key 'gpus' is repeated"),
        ("nodes: [{name: a, gpus: 1}, {name: a, gpus: 1}]", "the name 'a' is repeated"),
        ("nodes: [{name: node1, gpus: 1}, {gpus: 1}]", "the name 'node1' is repeated"),
        ("nodes: [{gpus: eight}]", "gpus must be a whole number"),
        ("nodes: [{gpus: true}]", "gpus must be a whole number"),
        ("nodes: [{gpus: 1000000000}]", "at most 1024"),
        ("nodes: [{gpus: 1, gpu_memory_gib: 81920}]", "at most 4096"),
        ("nodes: [{gpus: 1, gpu_memory_gib: .nan}]", "must be a number"),
        ('nodes: [{gpus: 1, name: "a\\e[2J"}]', "one line of text"),
        ("nodes: [{gpus: 2, nvlink: [0, 1]}]", "a list in which each item is a list"),
        ("nodes: [{gpus: 2, nvlink: [[1, 2]]}]", "names GPU 2, but the node has 2 GPUs"),
        ("nodes: [{gpus: 3, nvlink: [[0, 1], [1, 2]]}]", "names GPU 1 twice"),
        pytest.param("nodes: [" + "{gpus: 1024}," * 129 + "]", "more than the 131,072 GPUs", id="too many"),
    ],
)
def test_mistakes_are_refused_with_file_and_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=rf"cluster\.yaml: .*{message}"):
        read(tmp_path, text)


def test_an_absurd_number_of_equal_nodes_is_refused():
    with pytest.raises(ConfigError, match="past the limit"):
        equal_nodes(10**12, 8)
