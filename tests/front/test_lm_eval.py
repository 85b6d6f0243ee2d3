"""lm-eval scores a task through muster as through transformers. `./dev setup` gives it an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.front.harness import smollm_folder
from tests.support.deployments import deploy
from tests.support.needs import lacking

pytestmark = pytest.mark.thorough

PREAMBLE = "These are questions on general knowledge, each with its right answer. " * 6  # over a page, for the cache
QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "Köln am Rhein", "東京"], "answer": 0},
    {"question": "How many legs has a spider?", "choices": ["six legs", "eight legs", "12"], "answer": 1},
    {"question": "What do bees make?", "choices": ["milk and cheese", "silk", "honey"], "answer": 2},
]
PYTHON = Path(sys.prefix, "lm-eval/bin/python")
SCRIPT = """
import json, sys
import lm_eval
from lm_eval.tasks import TaskManager

def scores(model, arguments, **options):
    manager = TaskManager(include_defaults=False)
    result = lm_eval.simple_evaluate(model, arguments, [json.loads(task)], task_manager=manager, **options)
    return [answer for sample in result["samples"]["quiz"] for answer in sample["filtered_resps"]]

task, url, folder = sys.argv[1:]
ours = scores("local-completions", f"model=default,base_url={url}/v1/completions", batch_size=4)
print(json.dumps([ours, scores("hf", f"pretrained={folder},dtype=float32", device="cpu")]))
"""


def test_its_log_likelihoods_are_those_of_its_transformers_backend(tmp_path):
    if not PYTHON.exists():
        lacking("lm-eval is not installed; run `./dev setup`")
    (data := tmp_path / "quiz.json").write_text(json.dumps(QUESTIONS))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "description": PREAMBLE}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "answer"}
    environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}

    with deploy(smollm_folder(), dtype="float32", max_total_tokens=2048, chunked_prefill_size=48) as served:
        command = [PYTHON, "-c", SCRIPT, json.dumps(task), served.url, smollm_folder()]
        printed = subprocess.check_output(command, env=environment, text=True, timeout=280)
    ours, theirs = json.loads(printed.splitlines()[-1])
    print("largest gap:", max(abs(one[0] - other[0]) for one, other in zip(ours, theirs, strict=True)))
    assert len(ours) == 9
    assert ours == [[pytest.approx(score, abs=1e-3), greedy] for score, greedy in theirs]
