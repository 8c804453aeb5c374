"""A seeded audit of in-memory applications."""

import random

from partywall.audit.session import Audit
from partywall.audit.settings import Identity, Settings
from partywall.audit.target.caller import Caller
from partywall.audit.trial.victim import LocalVictim
from partywall.audit.verdict.judging import judge
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.virtual import MemoryTransport, run


class Quiet:
    def __getattr__(self, name):
        return lambda *arguments: None


def identities(**bodies):
    roles = dict.fromkeys(("victim", "prober"), None) | bodies
    return {role: Identity(f"http://{role}", f"{role}-key", body=body or {}) for role, body in roles.items()}


async def record_audit(app, channels, *, who=None, prober_app=None, seed=1, progress=None, **settings):
    who = who or identities()
    settings = Settings(tuple(channels.split(",")), **{"prompt_tokens": 128, "output_tokens": 4} | settings)

    def connect(identity):
        return MemoryTransport(prober_app if prober_app and "prober" in identity.url else app)

    coin = random.Random(seed + 1000)
    victim = LocalVictim(Caller(who["victim"], connect(who["victim"]), settings.timeout), lambda: coin.getrandbits(1))
    return await Audit(who, settings, connect=connect, rng=random.Random(seed), victim=victim).run(progress or Quiet())


async def audit_app(app, channels, **options):
    return judge(await record_audit(app, channels, **options))


def audit_sim(channels, sim=None, **options):
    return run(audit_app(SimApp(SimSettings(**sim or {})), channels, **options))


def verdicts(report):
    return {finding.name: finding.verdict for finding in report.channels}


def leaks(report):
    return {name for name, verdict in verdicts(report).items() if verdict == "leak"}
