"""The report's terms, for a reader who has never seen one."""

TERMS = {
    "Tenant": "a team or customer with its own API key. A co-tenant is another one on the same server.",
    "Victim, prober": "the audit's two roles. The victim does one of two things at random; the prober guesses which.",
    "Watcher": "someone on the network, who sees only the sizes and times of encrypted traffic.",
    "Engine, replica": "the program that runs the model, and one of several copies of it behind one URL.",
    "Channel": "one way for information to cross, such as a shared cache. Each test asks one yes/no question of it.",
    "Trial": "one random choice by the victim, and one observation of it. That observation is a query.",
    "Observable": "one thing measured in a reply, such as the time to its first token (a piece of a word).",
    "Bits a query": "what one trial reveals, from 0 (nothing) to 1 (the whole answer). 95% bounds are in brackets.",
    "Advantage": "how far the best guessing rule that was tried beats chance, from 0 (not at all) to 1 (always right).",
    "Resolution": "the upper bound, in bits a query, that a test must get down to in order to pass.",
    "Leak": "the observer did better than chance can explain. Alpha, in the settings, is the risk of a false alarm.",
    "None detected": "a pass: no leak was seen, and one above the upper bound is ruled out for the rules tried.",
    "Inconclusive": "no leak was seen, but the run cannot rule one out. It is not a pass.",
    "Control": "a check that the test could have seen a leak, such as that the cache works for the victim itself.",
    "Canary": "random text that the audit makes up for the victim to send. No real prompt is used.",
    "Exposure": "a leak multiplied by a query rate. It is arithmetic: the audit never extracts a secret.",
    "Share": "an observable's bits over the whole test's. Shares overlap, as two observables can tell the same thing.",
    "AUC": "how often a value from the second case is above one from the first. 0.5 is chance; 0 and 1 are certainty.",
    "Separation": "the gap between the two cases' medians over the usual noise. It is left out if there is no noise.",
    "partywall serve": "Partywall's gateway, a proxy that some fixes name. The audit does not depend on it.",
}

_OBSERVABLES = {
    "headers": "time to the reply's headers",
    "first_event": "time to the reply's first bytes",
    "first_token": "time to the first token",
    "end": "time to the end of the reply",
    "queueing": "time spent waiting",
    "tokens_per_second": "speed of the reply",
    "gap_count": "number of pauses between tokens",
    "bursts": "tokens that arrived together",
    "status": "HTTP status",
    "cached_tokens": "tokens that the server says it reused",
    "prompt_tokens": "the prompt's length, as the server counts it",
    "output_tokens": "the reply's length, as the server counts it",
    "reply_age": "age of the reply's timestamp",
    "reply_digest": "everything in the reply that is not new each time",
    "text_logprobs_digest": "the reply's logprobs",
    "mean_end": "time to the end of the replies, on average",
    "id_step": "step between reply ids",
    "header_names": "which headers the reply has",
}
_FAMILIES = {
    "gap_": "pauses between tokens",
    "bystander_": "timing of a request sent just behind the probe",
    "slowest_": "timing of the slowest copy of the probe",
    "reported_": "a figure that the server reports",
    "field:": "a number in the reply's body",
    "end less ": "time to the end of the reply, less a time that the server reports",
    "text_": "the reply's text",
    "places_": "how many of the prober's requests the server took",
    "header:": "a header of the reply",
    "order_": "order in which replies ended",
    "write_bytes": "sizes of the server's writes",
}


def observable(name: str) -> str:
    family = (meaning for prefix, meaning in _FAMILIES.items() if name.startswith(prefix))
    return _OBSERVABLES.get(name.partition(" #")[0]) or next(family, "a recorded value")
