"""Tags, and the table of places that keeps them."""

import pytest

from partywall.controls.partition.core.salts import may_reuse, salt_of, single_use_salt, tag_after, tag_of
from partywall.gateway.store.lease_table import LeaseTable


@pytest.mark.parametrize(
    ("tag", "slot_tag", "reuses"), [("a", "a", True), ("a", "b", False), ("a", "", False), ("", "", False)]
)
def test_only_a_slot_with_the_requests_own_tag_is_reused(tag, slot_tag, reuses):
    assert may_reuse(tag, slot_tag) is reuses


@pytest.mark.parametrize(
    ("slot_tag", "produced", "after"), [("b", True, "a"), ("a", False, "a"), ("b", False, ""), ("", False, "")]
)
def test_a_slot_is_its_new_owners_only_after_a_token(slot_tag, produced, after):
    assert tag_after("a", slot_tag, produced) == after


def test_a_tag_names_one_salt_and_does_not_show_it():
    one, other = salt_of(b"secret", ("a",)), salt_of(b"secret", ("b",))
    assert tag_of(one) != tag_of(other)
    assert tag_of(one)[:8] not in one
    assert tag_of(None) == ""


def test_a_single_use_salt_never_repeats():
    assert single_use_salt() != single_use_salt()


def test_a_place_has_one_holder():
    table = LeaseTable()
    assert [table.take(range(2), "a") for _ in range(3)] == [(0, ""), (1, ""), None]
    table.leave(1, "a")
    assert [table.take(range(2), "a") for _ in range(2)] == [(1, "a"), None]


def test_a_tag_lasts_only_until_the_next_holder():
    table = LeaseTable()
    table.take(range(1), "a")
    table.leave(0, "a")
    assert table.take(range(1), "b") == (0, "a")
    table.leave(0, "")
    assert table.take(range(1), "a") == (0, "")


def test_the_choice_is_own_then_untagged_then_longest_unused_and_never_outside_the_range():
    table = LeaseTable()
    for _ in range(5):
        table.take(range(5), "")
    for index, tag in ((4, "a"), (2, "c"), (0, "b"), (1, "a"), (3, "")):
        table.leave(index, tag)
    assert [table.take(range(4), "a") for _ in range(5)] == [(1, "a"), (3, ""), (2, "c"), (0, "b"), None]
