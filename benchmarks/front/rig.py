"""A deployment whose controller, agent and front are real, and whose one replica is a scripted lead or engine."""

import contextlib
import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.faults.simulated_nodes import simulated_deployment
from benchmarks.front import scripted_engine
from benchmarks.front.cases import CONTEXT, PROSE
from benchmarks.front.load import Subject
from muster.configs.model import ModelSettings
from muster.configs.options import load_settings
from muster.configs.source import find_model
from muster.downloads import text_folder
from muster.errors import ConfigError, DeploymentError
from muster.front.text.tokenizer import load_tokenizer
from muster.launcher.api.deployment import Deployment, start
from muster.system.network import Address

_TINY = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY |= {"intermediate_size": 256, "max_position_embeddings": CONTEXT}


@contextlib.contextmanager
def stand_in(model: str) -> Iterator[tuple[str, list[int]]]:
    """A folder with the model's tokenizer and template and a long context, and the tokens of some prose."""
    source = find_model(ModelSettings(model=model))
    if (text := text_folder(source)) is None or (tokenizer := load_tokenizer(text)) is None:
        raise ConfigError(f"{model} has no tokenizer, and the benchmark needs one with a chat template")
    with tempfile.TemporaryDirectory() as folder:
        for file in text.iterdir():
            if "config.json" not in (file.name, file.name.removeprefix("generation_")):
                Path(folder, file.name).symlink_to(file.absolute())
        Path(folder, "config.json").write_text(json.dumps(_TINY | {"vocab_size": source.geometry.vocab}))
        yield folder, tokenizer.encode(PROSE, add_special_tokens=False)


@contextlib.contextmanager
def scripted_front(model: str, **options: object) -> Iterator[Subject]:
    with stand_in(model) as (folder, script):
        deployment, _ = simulated_deployment(
            1, script, model=folder, load_format="dummy", max_running_requests=256, **options
        )
        with _front_of(deployment) as front:
            yield front


@contextlib.contextmanager
def relaying_front() -> Iterator[tuple[Subject, Subject]]:
    """And the engine behind it."""
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "python")
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {scripted_engine.__name__} "$@"\n')
        python.chmod(0o700)
        Path(folder, "config.json").write_text(json.dumps(_TINY | {"vocab_size": 256}))
        settings = {"model": folder, "engine": "vllm", "python": python, "device": "cpu", "address": "local"}
        deployment = start(load_settings(settings | {"port": 0, "max_running_requests": 256}))
        with _front_of(deployment) as front:
            engine = psutil.Process(deployment.status().ranks[0].pid)
            (address,) = (each.laddr for each in engine.net_connections() if each.status == psutil.CONN_LISTEN)
            yield front, Subject(f"http://{Address(*address)}", engine)


@contextlib.contextmanager
def _front_of(deployment: Deployment) -> Iterator[Subject]:
    with deployment:
        (front,) = deployment.status().fronts
        assert front.pid is not None
        yield Subject(deployment.url, psutil.Process(front.pid))
        if (status := deployment.status()).restarts or status.fronts != (front,):
            raise DeploymentError(f"a process was started again: {status.events[-1].message}")
