import asyncio
import json
import ssl
import time
from itertools import pairwise
from pathlib import Path

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from partywall.errors import UserError
from partywall.gateway.identity import key_source
from partywall.gateway.identity.jwt import JwtVerifier, UnknownKeyId
from partywall.net.clock import now
from partywall.policy.resolve import PolicyProblems
from partywall.policy.schema import Jwt
from tests.support.processes import serving
from tests.support.virtual import MemoryTransport
from tests.support.world import chat, plan_of, policy, world

ISSUER, DISCOVERY = "https://idp.test", "/.well-known/openid-configuration"
OLD, NEW = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": OLD,
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
RSA, ED448 = KEYS["RS256"], ed448.Ed448PrivateKey.generate()


def jwk(key=OLD, algorithm="ES256", kid="old", **fields):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": kid} | fields


def token(key=OLD, algorithm="ES256", kid="old", **changes):
    claims = {"iss": ISSUER, "aud": "llm", "exp": time.time() + 3600, "tenant": "victim"} | changes
    return jwt.encode(claims, key, algorithm, {"kid": kid} if kid else {})


def identity(**settings):
    return policy(identity={"jwt": {"issuer": ISSUER, "audience": "llm"} | settings})


class Issuer:
    """A page is a document, or the address that it redirects to."""

    def __init__(self):
        self.pages, self.seen, self.delay = {"/keys": {"keys": [jwk()]}}, [], 0
        self.announce(ISSUER)

    def announce(self, url, **changes):
        self.pages[DISCOVERY] = {"issuer": url, "jwks_uri": f"{url}/keys"} | changes

    def publish(self, *keys):
        self.pages["/keys"] = {"keys": keys}

    async def __call__(self, exchange):
        self.seen.append((now(), exchange.headers))
        page = self.pages.get(exchange.path)
        await asyncio.sleep(self.delay)
        if isinstance(page, str):
            exchange.outlet.respond(302, {"location": page}, b"")
        else:
            exchange.outlet.respond(200 if page else 404, {}, json.dumps(page).encode())


@pytest.fixture
def issuer(monkeypatch):
    """It answers for every host, in memory."""
    app = Issuer()
    monkeypatch.setattr(key_source, "Client", lambda address, ca_file: MemoryTransport(app))
    return app


async def ask(w, credential):
    reply = await w.send(None, None, "/v1/models", {"authorization": f"Bearer {credential}"})
    return reply.status, reply.ended - reply.sent


async def loaded(issuer=ISSUER, **settings):
    verifier = JwtVerifier(Jwt(issuer=issuer, audience="llm", **settings), Path())
    await verifier.refresh()
    return verifier


async def test_a_new_key_works_at_once_with_one_fetch_for_all(issuer):
    async with world(identity()) as w:
        issuer.publish(jwk(), jwk(NEW, kid="new"))
        issuer.seen.clear()
        headers = {"x-api-key": token(NEW, kid="new")}
        replies = await asyncio.gather(*(w.send(None, chat(), headers=headers) for _ in range(3)))
        await asyncio.sleep(60)
        assert [reply.status for reply in replies] == [200] * 3
        assert len(issuer.seen) == 1
        assert await ask(w, token(NEW, kid="made-up")) == (401, 0)


async def test_a_key_published_during_a_fetch_works(issuer):
    async with world(identity()) as w:
        await asyncio.sleep(60)
        issuer.delay = 0.5
        other = asyncio.create_task(ask(w, token(kid="made-up")))
        await asyncio.sleep(0.1)
        issuer.publish(jwk(NEW, kid="new"))
        assert [(await ask(w, token(NEW, kid="new")))[0], (await other)[0]] == [200, 401]


async def test_made_up_ids_neither_hammer_the_issuer_nor_shut_out_a_new_key(issuer):
    async with world(identity(), wait=False) as w:
        del issuer.seen[0]
        flood = []
        for i in range(60):
            flood.append(asyncio.create_task(ask(w, token(kid=str(i)))))
            await asyncio.sleep(0.3)
        assert [round(b[0] - a[0]) for a, b in pairwise(issuer.seen)] == [1, 2, 4, 4, 4]
        issuer.publish(jwk(NEW, kid="new"))
        assert (await ask(w, token(NEW, kid="new")))[0] == 200
        assert {status for status, _ in await asyncio.gather(*flood)} == {401}


async def test_a_silent_issuer_holds_up_only_unknown_ids_and_only_briefly(issuer, caplog):
    async with world(identity()) as w:
        issuer.delay = 1000
        waiting = asyncio.create_task(ask(w, unknown := token(kid="made-up")))
        await asyncio.sleep(2)
        assert [await ask(w, each) for each in (token(), "victim-key")] == [(200, 0)] * 2
        hopeless = token(NEW), token(kid="x", exp=1), token(kid="x", iss="other"), token("s" * 32, "HS256", "x"), "x"
        assert [await ask(w, each) for each in hopeless] == [(401, 0)] * 5
        assert await waiting == (401, pytest.approx(5))
        await asyncio.sleep(10)
        assert "jwks_refresh_failed" in caplog.text
        assert unknown not in caplog.text


async def test_keys_are_trusted_for_six_hours(issuer):
    verifier = await loaded()
    await asyncio.sleep(6 * 3600 - 1)
    assert verifier.verify(token())
    await asyncio.sleep(2)
    with pytest.raises(UnknownKeyId):
        verifier.verify(token())


async def test_a_client_that_leaves_while_waiting_is_not_served(issuer):
    async with world(identity()) as w:
        issuer.publish(jwk(NEW, kid="new"))
        issuer.delay = 0.5
        await w.send(None, chat(), headers={"x-api-key": token(NEW, kid="new")}, hang_up_after=0.01)
        await asyncio.sleep(10)
        assert not w.received()


@pytest.mark.parametrize(
    ("members", "key", "algorithm", "valid"),
    [
        *(([jwk(key, name)], key, name, True) for name, key in KEYS.items()),
        ([jwk(ED448, "EdDSA")], ED448, "EdDSA", True),
        ([jwk(RSA, "RS256")], RSA, "PS256", True),
        ([jwk(RSA, "RS256", alg="PS256")], RSA, "PS256", True),
        ([jwk(RSA, "RS256", alg="RS256")], RSA, "PS256", False),
        ([jwk()], KEYS["ES384"], "ES384", False),
        ([jwk()], "s" * 32, "HS256", False),
        ([jwk()], None, "none", False),
        ([jwk(NEW, use="enc"), jwk()], OLD, "ES256", True),
        ([jwk(NEW, use="enc"), jwk()], NEW, "ES256", False),
        ([jwk(NEW, key_ops=["deriveKey"]), jwk()], NEW, "ES256", False),
        ([jwk(RSA, "RS256"), jwk(NEW), jwk()], OLD, "ES256", True),
        ([None, {}, {"kty": []}, jwk(x=1), jwk(x="AA"), jwk(kid=[]), jwk(alg="none"), jwk()], OLD, "ES256", True),
    ],
)
async def test_what_a_key_verifies(issuer, members, key, algorithm, valid):
    issuer.publish(*members)
    assert bool((await loaded()).verify(token(key, algorithm))) == valid


@pytest.mark.parametrize("claims", [{"iss": ISSUER[:-1]}, {"iss": ISSUER + "/"}, {"aud": "ll"}, {"aud": []}])
async def test_the_issuer_and_the_audience_must_match_whole(issuer, claims):
    assert (await loaded()).verify(token(**claims)) is None


async def test_a_token_need_not_name_the_only_key(issuer):
    issuer.publish(jwk(RSA, "RS256"))
    assert (await loaded()).verify(token(RSA, "PS256", None))


@pytest.mark.parametrize(
    ("path", "claims", "status"),
    [
        ("org.id", {"org": {"id": "victim"}}, 200),
        ("org.id", {"org": {"id": ["staff", "victim", {}]}}, 200),
        ("groups", {"groups": ["staff", "/teams/clinic"]}, 200),
        ("groups", {"groups": ["victim", "/teams/clinic"]}, 200),
        ("groups", {"groups": ["victim"]}, 403),
        ("org.id", {"org": {"id": ["victim", "prober"]}}, 403),
        ("groups", {"groups": ["staff"]}, 403),
        ("org.id", {"org": [{"id": "victim"}]}, 403),
        ("org.id", {"org": "victim"}, 403),
        ("org.id", {"org.id": "victim", "org": {"id": "nobody"}}, 200),
        ("org.id", {"org.id": None, "org": {"id": "victim"}}, 403),
        ("https://a.test/org", {"https://a.test/org": "victim"}, 200),
        ("https://a.test/org.id", {"https://a.test/org": {"id": "victim"}}, 200),
    ],
)
async def test_nested_claims(issuer, path, claims, status):
    async with world(
        identity(tenant_claim=path, user_claim="who.id", groups={"/teams/clinic": "victim"} if path == "groups" else {})
    ) as w:
        credential = token(who={"id": "ann"}, **claims)
        assert (await ask(w, credential))[0] == status
        assert w.runtime.context.identifier.identify({"x-api-key": credential}).user == "user:ann"


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ({DISCOVERY: {"issuer": ISSUER, "jwks_uri": "https://cdn.test/keys"}}, None),
        ({DISCOVERY: {"issuer": ISSUER + "/", "jwks_uri": "https://cdn.test/keys"}}, "another issuer"),
        ({DISCOVERY: {"issuer": ISSUER, "jwks_uri": "http://cdn.test/keys"}}, "must be https"),
        ({DISCOVERY: {"issuer": ISSUER, "jwks_uri": "http://127.0.0.1/keys"}}, "to this machine"),
        ({DISCOVERY: {"issuer": ISSUER}}, "no jwks_uri"),
        ({"/keys": "https://cdn.test/moved"}, None),
        ({"/keys": "http://cdn.test/moved"}, "https to http"),
        *(
            ({"/keys": f"https://{host}/moved"}, "to this machine")
            for host in ("localhost", "a.localhost.", "127.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]")
        ),
        ({"/keys": "https://["}, "malformed"),
        ({"/keys": "https://a..test/moved"}, "malformed"),
        ({"/keys": "/keys"}, "too many redirects"),
        ({"/keys": None}, "HTTP 404"),
        ({"/keys": [1]}, "not a JSON object"),
        ({"/keys": {"keys": [jwk(use="enc")]}}, "no public signing key"),
        ({"/keys": {"keys": [jwk()], "padding": 2**19 * "x"}}, None),
        ({"/keys": {"keys": [jwk()], "padding": 2**20 * "x"}}, "larger than 1 MB"),
    ],
)
async def test_where_keys_may_come_from(issuer, pages, cause):
    issuer.pages |= {"/moved": issuer.pages["/keys"]} | pages
    if cause:
        with pytest.raises(UserError, match=cause):
            await loaded()
    else:
        assert (await loaded()).verify(token())


def test_discovery_and_redirects_over_sockets():
    app = Issuer()
    app.pages |= {"/keys": "/v1/?a=b", "/v1/": app.pages["/keys"]}
    with serving(app) as url:
        app.announce(url, issuer=url + "/")
        for jwks in (None, url + DISCOVERY, url + "/keys"):
            assert asyncio.run(loaded(url + "/", jwks=jwks)).verify(token(iss=url + "/"))
    assert all(h["user-agent"].startswith("partywall/") and "json" in h["accept"] for _, h in app.seen)


def test_a_private_ca_is_trusted_only_when_named(tmp_path):
    app, authority, context = Issuer(), trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(app, tls=context) as url:
        app.announce(url)
        assert asyncio.run(loaded(url, ca_file=str(tmp_path / "ca.pem"))).verify(token(iss=url))
        with pytest.raises(UserError, match="certificate"):
            asyncio.run(loaded(url))


@pytest.mark.parametrize("name", ["idp", "http://idp.test", "https://idp.test?a=b"])
def test_only_discovery_needs_the_issuer_to_be_an_https_url(name):
    plan_of(identity(issuer=name, jwks="jwks.json"))
    with pytest.raises(PolicyProblems, match="must be an https URL"):
        plan_of(identity(issuer=name))
