from partywall.policy.changes import masking_terms, restart_reasons
from tests.support.world import PACED, WINDOWS, plan_of, policy, tenant

PLAIN = plan_of(policy())


def test_replicas_must_agree_on_pacing_and_windows_but_not_on_their_tenants():
    one_paced = policy(tenants=[tenant("victim"), tenant("prober", timing={"pad_to_quantum": "all_requests"})])
    documents = (policy(), policy(PACED), policy(WINDOWS, sensitive=True), one_paced)
    assert len({repr(masking_terms(plan_of(document))) for document in documents}) == 4
    assert masking_terms(plan_of(policy(PACED, tenants=[tenant("a")]))) == masking_terms(plan_of(policy(PACED)))


def test_pacing_can_be_turned_on_by_a_reload_only_where_there_are_no_replicas():
    paced = plan_of(policy(PACED))
    assert [len(list(restart_reasons(PLAIN, paced, shared))) for shared in (False, True)] == [0, 1]
