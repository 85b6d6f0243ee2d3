"""The fronts of several deployments on one port, in one process. Each answers with its deployment's name."""

import asyncio
import contextlib
import socket

import httpx
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import JSONResponse

from muster.configs.server import ServerSettings
from muster.front.http.shared_port import SharedPort
from muster.protocol.records import Sibling
from muster.system.network import LOOPBACK, bind


def app_of(member):
    async def app(scope, receive, send):
        body = await Request(scope, receive).body()
        reply = {"from": member.name, "bytes": len(body), "data": [{"id": name} for name in member.models]}
        await JSONResponse(reply, 200 if member.serves else 503)(scope, receive, send)

    return app


def asked_at_each_front(members, *requests):
    """The replies to (method, path, body), which must not depend on whose front takes the connection."""

    async def ask():
        async with contextlib.AsyncExitStack() as closers:
            listeners = [closers.enter_context(bind(LOOPBACK, 0)) for _ in members]
            fronts = [
                SharedPort(app_of(each), listener, ServerSettings())
                for each, listener in zip(members, listeners, strict=True)
            ]
            known = [
                replace(each, fronts=((socket.gethostname(), f"http://{LOOPBACK}:{front.private_port}"),))
                for each, front in zip(members, fronts, strict=True)
            ]
            client, replies = await closers.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60)), []
            for at, front in enumerate(fronts):
                await front.start()
                closers.push_async_callback(front.stop, 0)
                front.follow((*known[at:], *known[:at]))
            for member, listener in zip(members, listeners, strict=True):
                url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
                if member.serves:
                    answers = [await client.request(method, url + path, json=body) for method, path, body in requests]
                    replies.append([(answer.status_code, answer.json()) for answer in answers])
            assert all(each == replies[0] for each in replies) and not any(front.passing_on for front in fronts)
            return replies[0]

    return asyncio.run(ask())


def member(name, *models, serves=True, former=()):
    return Sibling(name=name, port=1, max_body_bytes=1000, models=models, former=former, serves=serves)


def completion(model, **more):
    return "POST", "/v1/completions", {"model": model, **more}


def test_a_request_reaches_the_deployment_that_it_names():
    members = [member("a", "one", "org/first"), member("b", "two")]
    by_url = [("GET", "/v1/models/org/first", None), ("GET", "/status?deployment=b", None)]
    replies = asked_at_each_front(members, completion("one"), completion("two"), *by_url)
    assert [(status, reply["from"], bool(reply["bytes"])) for status, reply in replies] == [
        (200, "a", True),
        (200, "b", True),
        (200, "a", False),
        (200, "b", False),
    ]


def test_what_names_none_of_them_is_told_what_there_is():
    members = [member("a", "one"), member("b", "two")]
    wrong = [completion("three"), completion(""), ("GET", "/status?deployment=c", None), completion("one", x="x" * 999)]
    replies = asked_at_each_front(members, *wrong)
    assert [status for status, _ in replies] == [404, 400, 404, 413]
    assert all("one" in reply["error"]["message"] and "two" in reply["error"]["message"] for _, reply in replies[:2])


def test_a_name_that_has_moved_goes_to_its_new_deployment_once_that_serves():
    old = member("a", "new", "moved", former=("moved",))
    for serves, owner in [(False, "a"), (True, "b")]:
        members = [old, member("b", "moved", serves=serves)]
        answer, listing = asked_at_each_front(members, completion("moved"), ("GET", "/v1/models", None))
        assert answer[1]["from"] == owner
        assert listing[1]["data"] == [{"id": "moved"}, {"id": "new"}]
