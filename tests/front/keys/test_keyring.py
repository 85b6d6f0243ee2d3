import asyncio

import msgspec
import pytest

from muster.errors import RequestError
from muster.front.keys.keyring import Keyring
from muster.protocol.fronts import RoutingTable
from muster.protocol.keys import OWN_KEY, ChangedKey, Key, digest_of
from muster.system.keys import key_digest


def test_a_new_front_admits_nobody_before_it_knows_whether_the_key_was_changed():
    async def play():
        keyring = Keyring("old", awaits_table=True)
        asking = asyncio.gather(*map(keyring.find, ("old", "old", "", "\ufffd", "new", "new", "old")))
        await asyncio.sleep(0)
        keyring.follow(RoutingTable(version=1, own_key=ChangedKey(key_digest("new"))))  # as a new controller has it
        assert await asking == [None, None, None, None, OWN_KEY, OWN_KEY, None]
        keyring.follow(RoutingTable(version=2, own_key=ChangedKey(key_digest("newer"), digest_of("newer"))))
        assert [await keyring.find(secret) for secret in ("new", "newer")] == [None, OWN_KEY]

    asyncio.run(play())


def test_an_expired_key_is_told_so():
    keyring, key = Keyring("own"), Key(name="a", digest=digest_of("secret"), expires=1.0)
    keyring.follow(RoutingTable(version=1, keys=msgspec.msgpack.encode([key])))
    with pytest.raises(RequestError, match="the API key a has expired"):
        asyncio.run(keyring.find("secret"))
