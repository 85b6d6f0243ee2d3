"""A deployment that changes its engine while it serves."""

import pytest

from muster.errors import ConfigError
from tests.support.fake_engine import following
from tests.support.llama import EXPECTED, PROMPT, llama
from tests.support.relaying import Fakes
from tests.support.streams import Load, Stream


@pytest.mark.thorough
def test_update_moves_from_our_engine_to_another_and_back_under_load(tmp_path):
    fakes, count = Fakes(tmp_path), len(EXPECTED)
    ours, theirs = tuple(EXPECTED), tuple(following(PROMPT, count))

    def answer():
        return tuple(Stream(deployment.url, PROMPT, count).result())

    with llama() as deployment, Load(deployment.url, PROMPT, count) as load:
        with pytest.raises(ConfigError, match="--max-total-tokens is for muster's own engine"):
            deployment.update(**fakes.options("vllm"))
        with pytest.raises(ConfigError, match="would be stored"):
            deployment.update(**fakes.options("sglang", "--api-key", "hush"))
        deployment.update(**fakes.options("sglang"))
        (start,) = fakes.notes("start")
        assert answer() == theirs and [rank.pid for rank in deployment.status().ranks] == [start["pid"]]
        load.goes_on()

        deployment.update(engine="muster")
        assert answer() == ours and fakes.is_gone(start["pid"])
        assert deployment.generate(PROMPT, max_tokens=count, temperature=0).token_ids == EXPECTED
        load.goes_on()

        deployment.rollback()
        assert answer() == theirs and deployment.status().faults == ()
    assert load.answers() == {ours, theirs}
