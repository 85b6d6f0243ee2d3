"""Whether a controller that an agent has started is to be in charge, and from which record it goes on."""

import asyncio
from typing import Protocol

from muster.errors import MusterError
from muster.launcher.controller.controller import Replaced
from muster.launcher.controller.machine import Machine
from muster.launcher.controller.state import State, state_of
from muster.launcher.registry.ledger import Ledger
from muster.protocol.records import Record

START_S = 30  # that a controller which has claimed a term is given to write its first record


class Electorate(Protocol):
    """What such a controller can ask. Each method blocks, and raises MusterError if the head does not answer."""

    def answers(self, record: Record) -> bool:
        """Whether that record's controller does."""

    def read(self) -> Record | None:
        """The cluster's newest record under the deployment's name."""

    def join(self) -> None:
        """Only a node that is in the cluster may take over."""

    def ledger(self, record: Record) -> Ledger: ...


class Over(Exception):
    """The deployment has ended. Its argument is the cluster's record under that name."""


async def elect(
    agent: str, agent_key: bytes, id: str, own: Record | None, machine: Machine, others: Electorate
) -> tuple[Record, State]:
    """`own` is this node's copy of the record of the deployment `id`. Raises Replaced or Over."""
    if own is not None and (state := state_of(own)).controller_at == agent and state.controller_under == agent_key:
        return own, state
    try:
        record, term = await _take_over(id, own, machine, others)
    except MusterError as error:
        raise Replaced(f"{machine.hostname} cannot take over: {error}") from None
    state = state_of(record)
    state.term, state.controller_at, state.controller_under = term, agent, agent_key
    return record, state


async def _take_over(id: str, own: Record | None, machine: Machine, others: Electorate) -> tuple[Record, int]:
    """The head's store lets only one do so. This node's copy counts only where that store has lost the record."""

    async def newest() -> Record:
        if (record := await machine.call(others.read) or own) is None:
            raise Replaced
        if record.id != id or record.final is not None:
            raise Over(record)
        return record

    if own is not None and await machine.call(others.answers, own):
        raise Replaced
    record = await newest()
    if (own is None or record.control != own.remote_control) and await machine.call(others.answers, record):
        raise Replaced
    await machine.call(others.join)
    ledger = others.ledger(record)
    if (term := await machine.call(ledger.latest_term)) > record.term:  # its controller is starting, or did not get far
        await asyncio.sleep(START_S)
        if (await newest()).term > record.term:
            raise Replaced
    if not await machine.call(ledger.claim, term := max(term, record.term) + 1):
        raise Replaced
    return await newest(), term  # with all that the last controller has promised, since it can promise no more
