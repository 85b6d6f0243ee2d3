"""For Ray's autoscaler: a cloud in which each machine is a file of its tags. `AutoscaledCluster` runs the machines."""

import json
import uuid
from pathlib import Path

from ray.autoscaler.node_provider import NodeProvider


class Provider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._folder = Path(provider_config["folder"])

    def non_terminated_nodes(self, tag_filters):
        names = (path.stem for path in self._folder.glob("*.json"))
        return [name for name in names if tag_filters.items() <= self.node_tags(name).items()]

    def node_tags(self, node_id):
        try:
            return json.loads((self._folder / f"{node_id}.json").read_text())
        except FileNotFoundError:
            return {}

    def is_running(self, node_id):
        return bool(self.node_tags(node_id))

    def internal_ip(self, node_id):
        return node_id

    def create_node(self, node_config, tags, count):
        for _ in range(count):
            (order := self._folder / uuid.uuid4().hex).write_text(json.dumps(tags))
            order.rename(order.with_suffix(".json"))

    def terminate_node(self, node_id):
        (self._folder / f"{node_id}.json").unlink(missing_ok=True)
