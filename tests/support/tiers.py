"""A node's host tier with no agent around it. The test is its watchdog and its controller."""

import os
import select
import socket
import threading

from muster.launcher.agent import store
from muster.launcher.agent.tier import HostTier
from muster.protocol.blocks import HostCache, peer_key
from muster.protocol.wire import Endpoint, Keys, url_of
from muster.system.network import LOOPBACK


class Node:
    """For use in `with`."""

    def __init__(self, limit_bytes=1 << 28, host=LOOPBACK):
        self.keys, self.wanted, self._held = Keys.new(), HostCache(limit_bytes), {}
        self._port = socket.create_server((host, 0))

    def __enter__(self):
        (self._watchdog, self._agent), self._is_over = store.pair(), False
        copies = {name: list(map(os.dup, kept)) for name, kept in self._held.items()}
        self._tier = HostTier(self._agent, copies, self.keys.public)
        self.keep(self.wanted)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._end_agent()
        self._port.close()
        for kept in self._held.values():
            os.close(kept[0])

    @property
    def endpoint(self):
        return Endpoint(url_of(*self._port.getsockname()), peer_key(self.keys.public, self.wanted.generation))

    @property
    def used_bytes(self):
        """As the kernel counts them."""
        return sum(512 * os.fstat(kept[0]).st_blocks for kept in self._held.values())

    def keep(self, wanted):
        self.wanted = wanted
        self._tier.keep(wanted, self._port)
        while select.select([self._watchdog], [], [], 0)[0]:
            request, descriptors = store.take(self._watchdog)
            for descriptor in self._held.pop((request.kind, request.name), ()):
                os.close(descriptor)
            if descriptors:
                self._held[request.kind, request.name] = descriptors

    def restart_agent(self):
        self._end_agent()
        self.__enter__()

    def _end_agent(self):
        self._is_over = True
        self._thread.join()
        self._tier.keep(None, None)  # the watchdog does not hear of that
        for each in (self._watchdog, self._agent, *(door.socket for door in self._tier.doors)):
            each.close()

    def _serve(self):
        while not self._is_over:
            doors = self._tier.doors
            select.select([door.socket for door in doors], [], [], 0.02)
            for door in doors:
                door.answer()
