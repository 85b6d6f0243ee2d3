"""Requests with images, from the scheduler to the tower."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from muster.workers.models.tower import Tower
from tests.support.checkpoints import exact_checkpoint
from tests.support.engines import LocalEngine, capture, ids, logprob_errors
from tests.support.pictures import MODEL, by_transformers, picture, request_of

TEXT = list(range(1, 71))


def assert_as_transformers(engine, conversations, max_tokens=4):
    requests = [request_of(at, parts, max_tokens=max_tokens, logprobs=5) for at, parts in enumerate(conversations)]
    outputs = engine.run(requests)
    expected = [
        by_transformers(request.prompt, [part for part in parts if not isinstance(part, list)], tokens)
        for request, parts, tokens in zip(requests, conversations, ids(outputs), strict=True)
    ]
    assert ids(outputs) == ids(expected) and max(logprob_errors(outputs, expected)) < 1e-4


@pytest.fixture
def looks(monkeypatch):
    """The heights of the images that the tower has been given."""
    heights, look = [], Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda tower, pixels: heights.append(len(pixels)) or look(tower, pixels))
    return heights


def test_an_image_that_spans_chunks_is_encoded_once_beside_replayed_steps(looks):
    engine = LocalEngine(MODEL, chunked_prefill_size=16)
    capture(engine.runner, [2, 16], [2])
    wide, tall = picture(1, 280, 140), picture(2, 28, 196)
    assert_as_transformers(engine, [[TEXT[:20], picture(3), [5]], [TEXT[:9], wide, tall, TEXT[:3], picture(3)]])
    assert looks == [56, 140, 196, 56]
    assert {replayed for step, replayed in engine.steps if step.parts[0].chunks} == {False, True}


def test_pages_are_shared_by_equal_images_and_by_no_others(looks):
    engine, first = LocalEngine(MODEL), picture(1, 280, 280)
    (other := first.copy()).putpixel((279, 279), (0, 0, 0))
    cached = []
    for parts in ([TEXT, first, TEXT], [TEXT, other, TEXT], [TEXT, first, TEXT], [TEXT, first, [9]]):
        assert_as_transformers(engine, [parts])
        cached.append(engine.scheduler.admitted.pop().cached)
    assert cached == [0, 64, 192, 128] and len(looks) == 3  # the last goes on from the middle of the image


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_preempted_request_sees_its_image_again(prefix_cache):
    engine = LocalEngine(MODEL, max_total_tokens=320, disable_prefix_cache=not prefix_cache, chunked_prefill_size=40)
    assert_as_transformers(engine, [[TEXT[:5], picture(seed, 308, 308)] for seed in range(2)], max_tokens=72)
    assert engine.scheduler.preemptions


def test_kimi_vl_has_the_same_tower_under_other_names(tmp_path):
    folder = shutil.copytree(exact_checkpoint(MODEL), tmp_path / "model")
    renamed = {"mm_projector": "multi_modal_projector", "proj.0": "linear_1", "proj.2": "linear_2"}
    tensors = load_file(folder / "model.safetensors")
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "kimi_vl", "media_placeholder_token_id": config.pop("image_token_id")}
    (folder / "config.json").write_text(json.dumps(config))
    assert_as_transformers(engine := LocalEngine(folder), [[TEXT, picture(1), [7]]])
    assert not engine.ready.warnings
