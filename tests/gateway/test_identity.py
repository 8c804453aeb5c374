import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from partywall.errors import UserError
from tests.support.world import chat, policy, tenant, world

KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
JWT = {"jwt": {"jwks": "jwks.json", "issuer": "idp", "audience": "llm"}}
PROOF = "p" * 32


def publish(folder, key):
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1"}
    symmetric = {"kty": "oct", "kid": "2", "k": jwt.utils.base64url_encode(PROOF.encode()).decode()}
    (folder / "jwks.json").write_text(json.dumps({"keys": [public, symmetric]}))


def bearer(key=KEY, algorithm="ES256", kid="1", **changes):
    claims = {"iss": "idp", "aud": "llm", "exp": time.time() + 3600, "tenant": "victim"} | changes
    token = jwt.encode(
        {name: value for name, value in claims.items() if value is not None}, key, algorithm, {"kid": kid}
    )
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "victim-key"}, 200),
        ({"authorization": "bearer victim-key"}, 200),
        ({}, 401),
        ({"authorization": "Bearer victim-ke"}, 401),
        ({"authorization": f"Bearer {tenant('victim')['keys'][0]['sha256']}"}, 401),
        ({"authorization": "Bearer victim-key", "x-api-key": "prober-key"}, 401),
        ({"authorization": "Bearer victim-key", "x-api-key": "left-over-key-of-another-service"}, 200),
        ({"authorization": "Bearer left-over", "x-api-key": "victim-key"}, 200),
        ({"authorization": "Bearer left-over", "x-api-key": "another"}, 401),
        (bearer(), 200),
        (bearer(OTHER_KEY), 401),
        (bearer(None, "none"), 401),
        (bearer(PROOF, "HS256", "2"), 401),
        (bearer(exp=1), 401),
        (bearer(exp=None), 401),
        (bearer(aud="other"), 401),
        (bearer(iss="other"), 401),
        (bearer(tenant="nobody"), 403),
        (bearer(tenant=["victim", "prober"]), 403),
        ({"x-partywall-tenant": "victim", "x-partywall-proof": PROOF}, 200),
        ({"x-partywall-tenant": "victim"}, 401),
        ({"x-partywall-tenant": "victim", "x-partywall-proof": "guess", "x-api-key": "prober-key"}, 401),
    ],
)
async def test_who_gets_in(headers, status, tmp_path, monkeypatch):
    publish(tmp_path, KEY)
    monkeypatch.setenv("FRONT", PROOF)
    async with world(policy(identity=JWT | {"trusted_header": {"proof": {"env": "FRONT"}}}), tmp_path) as w:
        assert (await w.send(None, chat(), headers=headers)).status == status
        assert w.state("victim").replies["ok"] == len(w.received()) == (status == 200)


async def test_a_rotated_signing_key_takes_over(tmp_path):
    publish(tmp_path, KEY)
    async with world(policy(identity=JWT), tmp_path) as w:
        publish(tmp_path, OTHER_KEY)
        await asyncio.sleep(320)
        assert [(await w.send(None, chat(), headers=bearer(key))).status for key in (KEY, OTHER_KEY)] == [401, 200]


async def test_a_shared_or_unset_key_is_refused():
    shared, unset = [tenant("a"), tenant("a") | {"name": "b"}], [{"name": "a", "keys": [{"env": "NOT_SET_ANYWHERE"}]}]
    for tenants, cause in ((shared, "also a key of a"), (unset, "NOT_SET_ANYWHERE is not set")):
        with pytest.raises(UserError, match=cause):
            async with world(policy(tenants=tenants)):
                pass
