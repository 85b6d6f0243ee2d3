import pytest

from muster.configs.server import ServerSettings
from muster.front.text.language import load_text
from tests.front.harness import Front, geometry, smollm_folder


@pytest.fixture(scope="session")
def smollm_text():
    return load_text(smollm_folder(), geometry(), ServerSettings(), "smollm")


@pytest.fixture(scope="module")
def _shared_front(smollm_text):
    with Front(smollm_text) as front:
        yield front


@pytest.fixture
def front(_shared_front):
    _shared_front.engine.reset()
    return _shared_front
