"""The middleware before an engine's routes, and the journal that it writes."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest

from splitrig.pdserver import FleetError
from splitrig.pdserver._engines.sglang.sync import journal as journals
from splitrig.pdserver._engines.sglang.sync.asgi import Reply, Request
from splitrig.pdserver._engines.sglang.sync.middleware import BROADCAST, RESUME, Middleware
from splitrig.pdserver.seams import Journal

PORTS = {"prefill": 1, "decode": 2}
BEGIN, END = "/begin_weight_update", "/end_weight_update"


class Engine:
    """Answers as SGLang 0.5.23 does, as far as the middleware looks."""

    def __init__(self, folder, role, bridges=True, experts=b""):
        self.calls, self.role, self.experts, self.version = [], role, experts, "default"
        self.middleware = Middleware(self, folder, role, bridges, bool(experts))
        self.broadcast = asyncio.Event()
        self.broadcast.set()

    async def __call__(self, scope, receive, send):
        asked, path = json.loads((await receive())["body"]), scope["path"]
        status, said = 200, {"weight_version": self.version}
        if path == BROADCAST and self.calls.count(BEGIN) == self.calls.count(END):
            status, said = 400, {"message": "call begin_weight_update first"}
        elif path == BROADCAST:
            await self.broadcast.wait()
            self.version = asked["weight_version"]
        elif path == "/get_weight_version":
            status = 404
        elif path == "/generate":
            said = {"meta_info": said | {"output_token_logprobs": [[-1, 7, None]]}}
            if asked.get("return_routed_experts"):
                said["meta_info"]["routed_experts"] = base64.b64encode(self.experts).decode()
        self.calls += [path] * (status == 200)
        await Reply(status, json.dumps(said).encode()).send(send)

    async def ask(self, path, method="POST", **body):
        server = "127.0.0.1", PORTS[self.role]
        scope = {"method": method, "path": path, "headers": [], "server": server}
        request = Request(self.middleware, scope, asyncio.Future, json.dumps(body).encode())
        reply = await request.answer()
        return reply.status, json.loads(reply.body)


@pytest.fixture
def journal(tmp_path):
    plans = [SimpleNamespace(name=r, url=f"http://127.0.0.1:{port}") for r, port in PORTS.items()]
    return Journal(tmp_path, plans)


def test_each_update_by_broadcast_is_opened_and_closed_once(tmp_path, journal):
    engine = Engine(tmp_path, "decode")
    for version in "12":
        for _ in range(2):
            assert asyncio.run(engine.ask(BROADCAST, weight_version=version))[0] == 200
        asyncio.run(engine.ask(RESUME))
    assert engine.calls == [BEGIN, BROADCAST, BROADCAST, END, RESUME] * 2
    assert asyncio.run(engine.ask("/get_weight_version", "GET")) == (200, {"weight_version": "2"})
    journal.require_accepted()
    assert (journal.loaded["decode"], journal.resumed) == (["1", "2"], {"decode": "2"})
    assert [each.split()[0] for each in journal.stand_ins] == [BEGIN, "/get_weight_version,"]


def test_a_refusal_names_the_engine_the_route_and_the_reason(tmp_path, journal):
    asyncio.run(Engine(tmp_path, "prefill", bridges=False).ask(BROADCAST, weight_version="1"))
    with pytest.raises(FleetError, match=f"prefill refused {BROADCAST} with status 400: call beg"):
        journal.require_accepted()
    assert journal.stand_ins == journal.loaded["prefill"] == []


def test_a_trainer_that_answers_other_refusals_itself_hears_only_of_broadcasts(tmp_path, journal):
    line = {"server": ["127.0.0.1", PORTS["decode"]], "kind": "call", "status": 404, "reason": ""}
    (tmp_path / "0.jsonl").write_text(json.dumps(line | {"route": BEGIN}) + "\n")
    journal.require_accepted(only_broadcasts=True)
    asyncio.run(Engine(tmp_path, "prefill", bridges=False).ask(BROADCAST, weight_version="1"))
    with pytest.raises(FleetError, match=f"prefill refused {BROADCAST}"):
        journal.require_accepted(only_broadcasts=True)


def test_a_bucket_that_is_announced_and_never_sent(tmp_path, journal, monkeypatch):
    (engine := Engine(tmp_path, "decode")).broadcast.clear()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.ask(BROADCAST, weight_version="1"), 0.05))
    journal.require_accepted()
    monkeypatch.setattr(journals, "_BROADCAST_SECONDS", -1)
    with pytest.raises(FleetError, match=r"decode has waited .* announced and never sent"):
        journal.require_accepted()


def test_decode_gets_the_prompts_experts_from_prefill_whichever_answers_first(tmp_path, journal):
    engines = (
        Engine(tmp_path, "decode", experts=b"\0\0d"),
        Engine(tmp_path, "prefill", experts=b"pp"),
    )
    body = {"bootstrap_room": 5, "input_ids": [1, 2], "sampling_params": {"max_new_tokens": 3}}

    async def both():
        return await asyncio.gather(*(engine.ask("/generate", **body) for engine in engines))

    (_, reply), _ = asyncio.run(both())
    assert base64.b64decode(reply["meta_info"]["routed_experts"]) == b"ppd"
    (answer,) = journal.read().answers["decode"]
    assert (answer.prompt, answer.output, answer.budget) == (Journal.digest([1, 2]), [7], 3)
    assert journal.answers["prefill"][0].room == answer.room
    assert not list(tmp_path.glob("experts-*"))


def test_decode_keeps_the_trainer_waiting_until_it_is_released(tmp_path, journal):
    engine = Engine(tmp_path, "decode")

    async def held_at_version_2():
        journal.hold_after(2)
        await engine.ask(RESUME)
        engine.version = "2"
        resuming = asyncio.create_task(engine.ask(RESUME))
        while not journal.read().held:
            await asyncio.sleep(0.01)
        assert not resuming.done()
        journal.release()
        return await resuming

    assert asyncio.run(held_at_version_2())[0] == 200
