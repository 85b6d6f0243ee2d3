"""lm-eval scores a task through muster as through transformers. It is large, so it is not among the `dev` packages."""

import json

import pytest

from tests.front.harness import smollm_folder
from tests.support.deployments import deploy

pytestmark = pytest.mark.thorough

PREAMBLE = "These are questions on general knowledge, each with its right answer. " * 6  # over a page, for the cache
QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "Köln am Rhein", "東京"], "answer": 0},
    {"question": "How many legs has a spider?", "choices": ["six legs", "eight legs", "12"], "answer": 1},
    {"question": "What do bees make?", "choices": ["milk and cheese", "silk", "honey"], "answer": 2},
]


def test_its_log_likelihoods_are_those_of_its_transformers_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    lm_eval = pytest.importorskip("lm_eval", reason="needs `pip install lm-eval[api,hf]`")
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "quiz.json").write_text(json.dumps(QUESTIONS))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "description": PREAMBLE}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "answer"}

    def scores(model, arguments, **options):
        manager = TaskManager(include_defaults=False)
        result = lm_eval.simple_evaluate(model, arguments, [dict(task)], task_manager=manager, **options)
        return [answer for sample in result["samples"]["quiz"] for answer in sample["filtered_resps"]]

    with deploy(smollm_folder(), dtype="float32", max_total_tokens=2048, chunked_prefill_size=48) as served:
        ours = scores("local-completions", f"model=default,base_url={served.url}/v1/completions", batch_size=4)
    theirs = scores("hf", f"pretrained={smollm_folder()},dtype=float32", device="cpu")
    print("largest gap:", max(abs(one[0] - other[0]) for one, other in zip(ours, theirs, strict=True)))
    assert len(ours) == 9
    assert ours == [(pytest.approx(score, abs=1e-3), greedy) for score, greedy in theirs]
