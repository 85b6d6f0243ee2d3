"""Things that a test may lack. A user's run skips such a test; CI must have everything, so there it fails."""

import importlib.util
import os
import shutil

import pytest


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip this test: {reason}")
    pytest.skip(reason)


def need_program(name):
    return shutil.which(name) or lacking(f"{name} is not installed")


def need_package(name):
    if importlib.util.find_spec(name) is None:
        lacking(f"{name} is not installed")
