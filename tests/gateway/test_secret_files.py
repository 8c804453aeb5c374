"""Keys and secrets that a policy names by their files."""

import pytest
from pydantic import ValidationError

from partywall.errors import UserError
from partywall.gateway.store.choice import location
from partywall.policy.keys import describe_key, digest_of, revoke_key
from partywall.policy.schema import Key, Secret
from tests.support.processes import write_policy
from tests.support.world import backend, chat, plan_of, policy, tenant, world

TENANTS = [{"name": "team", "keys": [{"file": "key"}]}, tenant("other")]


async def test_a_reload_reads_every_file_again(tmp_path):
    identity = {"trusted_header": {"proof": {"file": "proof"}}}
    document = policy(tenants=TENANTS, backends=[backend(api_key={"file": "engine"})], identity=identity)

    def save(age):
        for name, value in (("key", f"{age}-key"), ("proof", age * 11), ("engine", age)):
            (tmp_path / name).write_text(value + "\n")

    async def statuses(age):
        named = {"x-partywall-proof": age * 11, "x-partywall-tenant": "team"}
        return (await w.send(age, chat())).status, (await w.send(None, chat(), headers=named)).status

    save("old")
    async with world(document, tmp_path) as w:
        save("new")
        assert [await statuses(age) for age in ("old", "new")] == [(200, 200), (401, 401)]
        await w.reload(document)
        assert [await statuses(age) for age in ("old", "new")] == [(401, 401), (200, 200)]
        assert w.backend().headers == {"authorization": "Bearer new"}


@pytest.mark.parametrize("content", [None, b"", b"\n", b"team-key\0", b"team-key\nsecond-key"])
async def test_a_file_without_one_key_lets_nobody_in_and_is_named(tmp_path, content):
    (path := tmp_path / "key").write_text("team-key")
    async with world(policy(tenants=TENANTS), tmp_path) as w:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(UserError, match=f"^{path} .* for a key of team$"):
            await w.reload(policy(tenants=TENANTS))
        assert [(await w.send(who, chat())).status for who in ("team", "other")] == [401, 200]


def test_the_store_and_the_commands_for_keys_read_files_too(tmp_path):
    (tmp_path / "url").write_text("redis://store\n")
    assert location(plan_of(policy(store={"file": "url"}), tmp_path)) == "redis://store"
    assert describe_key(Key(file="key"), tmp_path).startswith("one in key,")
    (tmp_path / "key").write_text("team-key\n")
    assert revoke_key(write_policy(tmp_path, policy(tenants=TENANTS)), "team", digest_of("team-key")[:8]) == 0


@pytest.mark.parametrize(
    ("kind", "sources"), [(Secret, {}), (Secret, {"env": "A", "file": "a"}), (Key, {"file": "a", "sha256": "a" * 64})]
)
def test_a_secret_has_one_source(kind, sources):
    with pytest.raises(ValidationError, match="exactly one of env, file"):
        kind(**sources)
