import json
import shutil
import subprocess
import sys

import pytest

from muster.configs.checkpoint_files import INDEX_FILE, check_checkpoint
from tests.support.checkpoints import FP8, tiny_checkpoint

SHARD = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(FP8), tmp_path / "model")


def test_sound_checkpoints_have_no_problem(folder):
    assert check_checkpoint(tiny_checkpoint("llama")) == []
    (folder / "consolidated.safetensors").write_bytes(b"not in the index, so never read")
    (folder / INDEX_FILE).write_bytes(b"\xef\xbb\xbf" + (folder / INDEX_FILE).read_bytes())
    assert check_checkpoint(folder) == []


@pytest.mark.parametrize(
    ("file", "damage", "problem"),
    [
        (SHARD, None, "is missing"),
        (SHARD, lambda data: b"", "is truncated"),
        (SHARD, lambda data: data[:100], "is truncated"),
        (SHARD, lambda data: data[:-1], "is truncated"),
        (SHARD, lambda data: data + b"\0", "is damaged"),
        (SHARD, lambda data: b"<html>Not found</html>", "is damaged"),
        (SHARD, lambda data: bytes(len(data)), "damaged header"),
        (SHARD, lambda data: data[:20] + b"\xff\xfe" + data[22:], "damaged header"),
        (SHARD, lambda data: data.replace(b"[128,256]", b"[128,255]", 1), "does not fit its shape"),
        (SHARD, lambda data: data.replace(b"layers.1.", b"layers.7.", 1), "which the index places there"),
        (SHARD, lambda data: POINTER, "git lfs pull"),
        (INDEX_FILE, lambda data: POINTER, "git lfs pull"),
        (INDEX_FILE, lambda data: data[:50], "is damaged"),
        (INDEX_FILE, lambda data: json.dumps({"weight_map": {"a": "../b"}}).encode(), "outside the model folder"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(folder, file, damage, problem):
    path = folder / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    (found,) = check_checkpoint(folder)
    assert str(path) in found and problem in found


def test_a_folder_without_weights(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert "has no weights" in check_checkpoint(tmp_path)[0]
    assert "does not exist" in check_checkpoint(tmp_path / "absent")[0]


def test_checking_needs_no_torch():
    program = "import sys, muster.configs.checkpoint_files; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
