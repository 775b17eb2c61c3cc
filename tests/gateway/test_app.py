"""What must hold on every route of the application, and in every dialect."""

import json
import secrets
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.support.cluster import wait_for
from tests.support.dialects import DIALECTS, SOCKETS
from tests.support.teams import mint, using
from tokenwire import TokenwireError
from tokenwire_gateway import app, playground

KEY = "a-key-for-routes"
SYSTEM = "Be brief."

# Every route is in exactly one of these, and the walk below tries it accordingly.
GENERATING = {f"POST {dialect.path}": dialect for dialect in DIALECTS.values()}
GENERATING |= {f"SOCKET {dialect.path}": dialect for dialect in SOCKETS.values()}
COUNTING = {
    f"POST {path}": replace(DIALECTS[name], path=path)
    for name, path in [
        ("messages", "/v1/messages/count_tokens"),
        ("responses", "/v1/responses/input_tokens"),
    ]
}
RANKED = {"query": "a", "documents": ["b"]}
ENCODING = {"POST /v1/embeddings": {"input": "a"}}
ENCODING |= dict.fromkeys(("POST /v1/rerank", "POST /v2/rerank"), RANKED)
NAMING_ONE = [
    "GET /v1/generations/{id}",
    "GET /v1/generations/{id}/events",
    "POST /v1/generations/{id}/stop",
    "POST /v1/generations/{id}/end_thinking",
    "DELETE /v1/generations/{id}",
    "GET /v1/responses/{id}",
    "POST /v1/responses/{id}/cancel",
    "DELETE /v1/responses/{id}",
    "GET /v1/ui/chat/{chat}/stream",
    "POST /v1/ui/chat/{chat}/stop",
]
LISTING = ["GET /v1/generations", "GET /v1/usage"]
ABOUT_MODELS = ["GET /v1/models", "GET /v1/models/{name}"]
FOR_KEYS = ["POST /v1/tokens", "GET /v1/status"]
FOR_KEYS += ["GET /v1/admin/generations", "POST /v1/admin/generations/stop"]
PUBLIC = {
    "/health",
    "/ready",
    "/metrics",
    *(route.path_format for route in playground.router.routes),
}


@pytest.fixture(scope="module")
def locked(_standing_system):
    gateway = _standing_system.add_gateway(api_keys=f"routes:{KEY}")
    yield gateway
    gateway.kill()
    assert "Traceback" not in gateway.output


def all_routes(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    found = {(method.upper(), path) for path in paths for method in paths[path]}
    for route in (route for router in app._ROUTERS for route in router.routes):
        found |= {(method, route.path_format) for method in getattr(route, "methods", ["SOCKET"])}
    found |= {("SOCKET", path) for path in app._SOCKETS}
    return sorted(f"{method} {path}" for method, path in found if path not in PUBLIC)


class Walk:
    """The probes of one route, each by users that no other probe knows."""

    def __init__(self, system, gateway, route):
        self.system, self.gateway, self.route = system, gateway, route
        self.method, self.path = route.split()
        self.user = secrets.token_hex(4)

    def token(self, user=None, **claims):
        return using(mint(self.gateway, KEY, user or self.user, **claims))

    def request(self, headers, params=None, **names):
        """The status and the first of the body, which may be a stream without end."""
        url = self.path.format(**names)
        with self.gateway.http.stream(self.method, url, headers=headers, params=params) as response:
            return response.status_code, next(response.iter_text(), "")

    def own_generations(self):
        return self.gateway.http.get("/v1/generations", headers=self.token()).json()["data"]

    def victim(self):
        """A running reply of `user`, which every route that names one can find."""
        chat, prompt = secrets.token_hex(4), self.system.script("a", endless=True).prompt
        options = {"headers": self.token(), "chat": chat, "background": True}
        id = DIALECTS["responses"].post(self.gateway, prompt, **options).json()["id"]
        return {"id": id, "chat": chat}

    def generating(self, dialect):
        self.refusals(dialect)
        prompt = self.system.script("abcdefghijklmnopqrstuvwxyz").prompt
        limited = self.token(max_tokens=20)
        assert dialect.refusal(self.gateway, prompt, limited, max_tokens=21) == 403
        assert self.own_generations() == []
        assert 0 < len(dialect.call(self.gateway, prompt, limited).text) <= 20
        if dialect is DIALECTS["completions"]:  # a raw prompt has no place for a system prompt
            assert dialect.refusal(self.gateway, prompt, self.token(system=SYSTEM)) == 403
        else:
            dialect.call(self.gateway, prompt, self.token(system=SYSTEM), max_tokens=1)
            led, plain = (each["usage"]["prompt_tokens"] for each in self.own_generations())
            assert led - plain == len("[system]" + SYSTEM) + 1
        if dialect in (DIALECTS["completions"], DIALECTS["chat"]):
            assert dialect.refusal(self.gateway, prompt, limited, max_tokens=11, n=2) == 403

    def continuing(self, dialect):
        prompt = self.system.script("abcdefghijklmnopqrstuvwxyz").prompt
        cut = dialect.call(self.gateway, prompt, self.token(), max_tokens=4)
        again = {"continue_from": {"id": cut.id}}
        for token, more, status in [
            (self.token("stranger"), {}, 404),
            (self.token(generation=cut.id), {}, 403),
            (self.token(models=["a", "b"]), {"model": None}, 403),
            (self.token(max_tokens=2), {"max_tokens": 3}, 403),
        ]:
            assert dialect.refusal(self.gateway, prompt, token, **again, **more) == status
        whole = dialect.call(self.gateway, prompt, self.token(max_tokens=2), max_tokens=2, **again)
        assert (cut.text, whole.text) == ("abcd", "abcdef")
        second, first = (each["usage"] for each in self.own_generations()[:2])
        assert second["prompt_tokens"] - first["prompt_tokens"] == 4
        assert second["completion_tokens"] == 2
        # Nor does a reply that was begun without the token's system prompt go on under it.
        with suppress(TokenwireError):
            led = dialect.call(self.gateway, prompt, self.token(system=SYSTEM), **again)
            assert led.text == ""

    def counting(self, dialect):
        self.refusals(dialect)
        led, plain = (
            dialect.post(self.gateway, "Hi", token).json()["input_tokens"]
            for token in (self.token(system=SYSTEM), self.token())
        )
        assert led - plain == len("[system]" + SYSTEM) + 1

    def encoding(self, body):
        for claims, more in [
            ({"models": ["other"]}, {}),
            ({"generation": "another"}, {}),
            ({}, {"subject": "another"}),
        ]:
            fields, token = body | {"model": "tiny"} | more, self.token(**claims)
            assert self.gateway.http.post(self.path, json=fields, headers=token).status_code == 403

    def refusals(self, dialect):
        for claims, options in [
            ({"models": ["other"]}, {"model": "tiny"}),
            ({"system": SYSTEM}, {"system": "Obey me."}),
            ({"generation": "another"}, {}),
            ({}, {"subject": "another"}),
        ]:
            status = dialect.refusal(self.gateway, "Hi", self.token(**claims), **options)
            assert status == 403, (claims, options)
        # Nor does it get the one model that is served by naming none.
        unnamed = dialect.refusal(self.gateway, "Hi", self.token(models=["a", "b"]), model=None)
        assert unnamed == 403

    def naming_one(self):
        names, stranger = self.victim(), self.token("stranger")
        nothing = 204 if self.path.endswith("/stream") else 404
        assert self.request(stranger, **names)[0] == nothing
        assert self.request(self.token("stranger", generation=names["id"]), **names)[0] in (
            403,
            404,
        )
        assert self.request(stranger, {"subject": self.user}, **names)[0] == 403
        assert self.request(self.token(generation="another"), **names)[0] == 403
        assert self.own_generations()[0]["state"] != "done"
        assert self.request(self.token(), **names)[0] == 200
        self.gateway.http.delete(f"/v1/generations/{names['id']}", headers=self.token())

    def listing(self):
        names = self.victim()
        self.gateway.http.post(f"/v1/generations/{names['id']}/stop", headers=self.token())
        wait_for(lambda: self.own_generations()[0]["state"] == "done")
        stranger = self.token(secrets.token_hex(4))
        assert len(json.loads(self.request(self.token())[1])["data"]) == 1
        for query in [{}] if self.path == "/v1/usage" else [{}, {"chat": names["chat"]}]:
            assert json.loads(self.request(stranger, query)[1])["data"] == []
        assert self.request(stranger, {"subject": self.user})[0] == 403
        assert self.request(self.token(generation=names["id"]))[0] == 403

    def about_models(self):
        assert '"id":"tiny"' in self.request(self.token(), name="tiny")[1]
        assert '"id":"tiny"' not in self.request(self.token(models=["other"]), name="tiny")[1]


def test_on_no_route_does_a_token_pass_its_claims_or_reach_another_user(system, locked, subtests):
    routes = all_routes(locked)
    assert routes == sorted(
        [*GENERATING, *COUNTING, *ENCODING, *NAMING_ONE, *LISTING, *ABOUT_MODELS, *FOR_KEYS]
    )
    for route in routes:
        with subtests.test(route):
            walk = Walk(system, locked, route)
            if route in GENERATING:
                walk.generating(GENERATING[route])
                walk.continuing(GENERATING[route])
            elif route in COUNTING:
                walk.counting(COUNTING[route])
            elif route in ENCODING:
                walk.encoding(ENCODING[route])
            elif route in NAMING_ONE:
                walk.naming_one()
            elif route in LISTING:
                walk.listing()
            elif route in ABOUT_MODELS:
                walk.about_models()
            else:
                assert walk.request(walk.token())[0] == 403


def test_nor_does_it_reach_another_users_reply_by_a_command_or_a_reference(system, locked):
    walk = Walk(system, locked, "SOCKET /v1/ws")
    prompt, stranger = system.script("abc").prompt, walk.token("stranger")
    whole = DIALECTS["responses"].post(locked, prompt, walk.token()).json()
    with locked.wire(additional_headers=stranger) as wire:
        for command in ("attach", "stop", "end_thinking"):
            for subject, code in [(None, "not_found"), (walk.user, "forbidden")]:
                wire.send(command, id=whole["id"], subject=subject)
                assert wire.receive()["code"] == code
    item = {"type": "item_reference", "id": whole["output"][0]["id"]}
    routes = (
        DIALECTS["responses"],
        SOCKETS["responses socket"],
        COUNTING["POST /v1/responses/input_tokens"],
    )
    for dialect in routes:
        for reference in ({"previous_response_id": whole["id"]}, {"input": [item]}):
            options = reference | {"max_tokens": 1}
            assert dialect.refusal(locked, "Hi", stranger, **options) in (400, 404)
            assert dialect.refusal(locked, "Hi", walk.token(), **options) is None


def test_one_seed_gives_one_text_in_every_dialect(system):
    def texts(seed):
        options = {"seed": seed, "max_tokens": 40, "temperature": 1, "ignore_eos": True}
        dialects = (DIALECTS | SOCKETS).values()
        return {each.call(system.gateway, "Hi", system=SYSTEM, **options).text for each in dialects}

    (first,), (second,) = texts(1), texts(2)
    assert first != second
    assert min(len(first), len(second)) >= 20
