"""`partywall keys`, on policies as people lay them out."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from partywall.errors import UserError
from partywall.policy.keys import add_key, digest_of, revoke_key
from partywall.policy.loading import load_policy
from tests.support.processes import partywall
from tests.support.world import policy, tenant

A, B = "a" * 64, "ab" * 32
HEAD = 'backends: [{name: main, url: "http://engine", engine: vllm}]  # One.\n'
LAYOUTS = {
    "block": f"""tenants:
  # First.
  - name: one  # Legal.
    keys:
      - sha256: {A}
        user: ann
      # Bob's.
      - sha256: {B}

  # Second.
  - name: two
    keys: [{{env: TWO}}]
# The end.
store: x.db
""",
    "no indent, no last newline": f"""tenants:
- name: two
  keys: [env: TWO]
- keys:  # Here.
  - sha256: {A}
  - sha256: {B}
  name: one""",
    "flow": f"tenants: [{{name: one, keys: [{{sha256: {A}}}, {{sha256: {B}}}]}}, "
    "{name: two, keys: [{env: TWO}]}]  # All.\n",
    "flow on several lines": f"""tenants:
  - name: one
    keys: [
      {{sha256: {A}}},  # Ann's.
      {{sha256: {B}}}
    ]
  - {{name: two, keys: [{{env: TWO}}]}}
""",
    "folded scalars": f"""tenants:
  - name: one
    keys:
      - sha256: >-
          {A}
      # Bob's.
      - sha256: |-
          {B}

  - keys: [{{env: TWO}}]
    name: >-
      two
  # The end.
store: x.db
""",
    "anchors with dashes, and an alias at the end": f"""tenants: &all-of-them
  - name: one
    scheduling: &few-lanes {{lanes: 2}}
    keys: &ones-keys  # Note: two - so far.
      - &anns-key {{sha256: {A}}}
      - &bobs-key
        sha256: {B}
  - name: two
    keys: [{{env: TWO}}]
    scheduling: *few-lanes
""",
}


def digests(path):
    return {name: [key.sha256 for key in each.config.keys] for name, each in load_policy(path).tenants.items()}


@pytest.mark.parametrize("order", [(A, B), (B, A)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_come_and_go_and_every_comment_stays_in_its_order(tmp_path, layout, order):
    (path := tmp_path / "policy.yaml").write_text(text := HEAD + LAYOUTS[layout])
    third, _ = add_key(path, "one", "cy", False)
    fresh, is_new = add_key(path, "007", None, True)
    assert digests(path) == {"one": [A, B, digest_of(third)], "two": [None], "007": [digest_of(fresh)]}
    assert is_new and load_policy(path).tenants["007"].sensitive and third not in path.read_text()
    assert [revoke_key(path, "one", digest[:6].upper()) for digest in (*order, digest_of(third))] == [2, 1, 0]
    last, _ = add_key(path, "one", None, False)
    assert digests(path)["one"] == [digest_of(last)]
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_digest_that_is_listed_twice_is_revoked_whole(tmp_path, layout):
    (path := tmp_path / "policy.yaml").write_text(HEAD + LAYOUTS[layout].replace(B, A.upper()))
    assert revoke_key(path, "one", "aaaa") == 0
    assert digests(path) == {"one": [], "two": [None]}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [*product(["", "\ufeff"], ["utf-8", "utf-16-le", "utf-16-be"]), ("\ufeff", "utf-32-le"), ("", "cp1252")],
)
def test_a_policy_is_saved_as_it_was_found(tmp_path, mark, encoding, newline):
    saved = f"{mark}# Café.\n{HEAD}{LAYOUTS['block']}".replace("\n", newline).encode(encoding)
    (path := tmp_path / "policy.yaml").write_bytes(saved)
    key, _ = add_key(path, "one", "Иван", False)
    assert load_policy(path).tenants["one"].config.keys[-1].user == "Иван"
    revoke_key(path, "one", digest_of(key))
    assert path.read_bytes() == saved


def test_a_policy_in_json_stays_json_and_a_tenant_with_no_list_gets_one(tmp_path):
    identity = {"trusted_header": {"proof": {"env": "PROOF"}}}
    document = policy(tenants=[tenant("one"), {"name": "two"}], identity=identity)
    (path := tmp_path / "policy.json").write_text(json.dumps(document, indent=1))
    keys = {name: add_key(path, name, None, False, may_be_new=True)[0] for name in ("one", "two", "three")}
    revoke_key(path, "one", digest_of(keys["one"]))
    assert [len(each["keys"]) for each in json.loads(path.read_text())["tenants"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: revoke_key(path, "one", "pw-the-key-itself"), "not the key$"),
        (lambda path: revoke_key(path, "one", "ffff"), "0 keys of one start with ffff; it has aaaaaaaaaaaa, abab"),
        (lambda path: revoke_key(path, "two", "ffff"), "one in TWO, which is not set here"),
        (lambda path: revoke_key(path, "nobody", "aaaa"), "no tenant named nobody"),
        (lambda path: add_key(path, "a: b", None, False), "only letters"),
        (lambda path: add_key(path, "onr", None, False), "no tenant named onr; did you mean one. To add .* --new"),
        (lambda path: add_key(path, "one", None, True), "already a tenant"),
        (lambda path: add_key(path, "alias", None, False), "YAML alias"),
        (lambda path: add_key(path, "two", None, False), "YAML alias"),
    ],
)
def test_what_cannot_be_done_is_named_and_changes_nothing(tmp_path, change, cause):
    text = (
        HEAD
        + LAYOUTS["flow on several lines"].replace("keys: [{env", "keys: &k [{env")
        + "  - {name: alias, keys: *k}\n"
    )
    (path := tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        change(path)
    assert path.read_text() == text


def test_commands_at_once_lose_no_key_and_print_it_alone(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(HEAD + LAYOUTS["block"])
    with ThreadPoolExecutor(4) as threads:
        printed = list(threads.map(lambda _: partywall("keys", "add", path, "new", "--new").stdout, range(4)))
    assert sorted(digests(path)["new"]) == sorted(digest_of(line.removesuffix("\n")) for line in printed)
    assert partywall("keys", "revoke", path, "two", digest_of("k")[:8], env={"TWO": "k"}).returncode == 0
    assert digests(path)["two"] == []
    listed = [line.split() for line in partywall("keys", "list", path).stdout.splitlines()]
    assert ["one", "no", A[:12], "ann"] in listed and ["two", "no", "no", "key"] in listed
