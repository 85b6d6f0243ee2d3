import io
import os
import zipfile

import pytest

from muster.errors import ConfigError
from muster.launcher.jobs import archives
from muster.launcher.jobs.archives import own_code, working_folder


def make(root, files):
    """A number stands for a sparse file of that size."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else "")
        if isinstance(content, int):
            os.truncate(path, content)


def names(archive):
    return zipfile.ZipFile(io.BytesIO(archive.data)).namelist()


def test_history_environments_and_what_is_ignored_stay_behind(tmp_path):
    heavy = dict.fromkeys([".git/objects/pack", "lib/.git/pack", ".venv/torch.so", "out/last.pt", "lib/a.bin"], 1 << 30)
    make(tmp_path, heavy | {"train.py": "x", "lib/b.py": "y", ".gitignore": "out/\n", "lib/.rayignore": "*.bin\n"})
    (tmp_path / "lib" / "up").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "alias.py").symlink_to("train.py")
    os.mkfifo(tmp_path / "pipe")
    assert names(working_folder(tmp_path)) == [".gitignore", "alias.py", "lib/.rayignore", "lib/b.py", "train.py"]


def test_weights_are_refused_with_the_largest_paths(tmp_path):
    make(
        tmp_path,
        {"train.py": "x", "weights/1.safetensors": 40 << 30, "weights/2.safetensors": 2 << 30, "a.csv": 1 << 20},
    )
    with pytest.raises(ConfigError, match=r"largest are weights/ \(42.0 GiB\), a.csv \(1.0 MiB\), train.py"):
        working_folder(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_FILES", 10)
    make(tmp_path, {f"images/{index}": "" for index in range(30)})
    with pytest.raises(ConfigError, match=r"more than 10 files. The largest are images/"):
        working_folder(tmp_path)


def test_an_archive_is_named_by_its_content_alone(tmp_path):
    make(tmp_path, {"train.py": "x"})
    first = working_folder(tmp_path)
    os.utime(tmp_path / "train.py", (0, 0))
    assert working_folder(tmp_path) == first
    make(tmp_path, {"train.py": "y"})
    assert working_folder(tmp_path).name != first.name


def test_our_own_code_goes_with_its_data_files():
    assert {"muster/launcher/jobs/entry.py", "muster/front/text/templates/chatml.jinja"} <= set(names(own_code()))
