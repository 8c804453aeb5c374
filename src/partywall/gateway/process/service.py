"""One gateway process: listen, reload on SIGHUP, and drain on SIGTERM."""

import asyncio
import contextlib
import gc
import resource
import signal
import ssl
import sys
from dataclasses import dataclass
from pathlib import Path

import uvloop

from partywall.errors import UserError
from partywall.gateway.background import spawn
from partywall.gateway.control import Control
from partywall.gateway.events import note, warn
from partywall.gateway.process.admin import AdminApp
from partywall.gateway.process.logs import start_logging
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.request.handler import Handler
from partywall.gateway.store.choice import store_for
from partywall.net.server import Server
from partywall.policy.loading import load_policy
from partywall.policy.plan import Plan

# A thread that parses or logs must give the interpreter back well within a frame's tolerance.
_SWITCH_SECONDS = 0.0005
_OPEN_FILES = 65536
_WATCH_SECONDS = 1.0
# Requests leave no cycles, so collecting while a batch of them is in flight finds nothing.
_YOUNG_OBJECTS = 5000


@dataclass(frozen=True)
class Options:
    controls: tuple[type[Control], ...]
    policy: Path
    host: str
    port: int
    admin_host: str
    admin_port: int | None
    drain_seconds: float
    access_log: bool
    watch: bool = False
    share_port: bool = False


def _load_certificate(context: ssl.SSLContext, plan: Plan) -> ssl.SSLContext | None:
    if not (tls := plan.policy.tls):
        return None
    try:
        context.load_cert_chain(plan.folder / tls.certificate, plan.folder / tls.key, password="")
    except OSError as error:
        raise UserError(f"cannot load the TLS certificate and key: {error.strerror}") from None
    return context


def _version_of(path: Path) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size
    return ()


def _secret_files(plan: Plan) -> list[Path]:
    policy, header = plan.policy, plan.policy.identity.trusted_header
    secrets = [header and header.proof, *(backend.api_key for backend in policy.backends)]
    secrets += [key for tenant in policy.tenants for key in tenant.keys]
    return [plan.folder / secret.file for secret in secrets if secret and secret.file]


class _Service:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._reloading: asyncio.Task[None] | None = None

    async def run(self) -> None:
        options, loop, stop = self._options, asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        async with contextlib.AsyncExitStack() as stack:
            versions = [_version_of(options.policy)]
            plan = load_policy(options.policy)
            self._secret_files = _secret_files(plan)
            versions += map(_version_of, self._secret_files)
            tls = _load_certificate(self._tls, plan)
            self._runtime = runtime = Runtime(store_for(plan), options.controls)
            stack.push_async_callback(runtime.close)
            await runtime.start(plan)
            if options.admin_port is not None:
                admin = Server(AdminApp(runtime))
                await admin.listen(options.admin_host, options.admin_port)
                stack.push_async_callback(admin.drain, 0)
            server = Server(Handler(runtime.context, runtime.answer_probe))
            port = await server.listen(options.host, options.port, tls, options.share_port)
            # What exists now lives for good; scanning it again would stall frames.
            gc.collect()
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            loop.add_signal_handler(signal.SIGHUP, self._start_reloading)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
            if options.watch:
                stack.callback(spawn(self._watch(versions)).cancel)
            note("listening", host=options.host, port=port, tls=bool(tls))
            await stop.wait()
            runtime.draining = True
            note("draining")
            await server.drain(options.drain_seconds)
        note("stopped")

    async def _watch(self, loaded: list[tuple[int, ...]]) -> None:
        """Reload when a file changes, but only once it has stayed the same for a while, so it is not half written."""
        seen = loaded
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            earlier, seen = seen, [_version_of(path) for path in (self._options.policy, *self._secret_files)]
            if seen == earlier != loaded:
                loaded = seen
                self._start_reloading()

    def _start_reloading(self) -> None:
        self._reloading = spawn(self._reload_after(self._reloading))

    async def _reload_after(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            # The earlier reload may be waiting for an engine, which must not delay this reload's keys.
            earlier.cancel()
            await asyncio.wait([earlier])
        try:
            plan = await asyncio.to_thread(load_policy, self._options.policy)
            self._secret_files = _secret_files(plan)
            self._runtime.take_keys(plan)
            _load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), plan)
            await self._runtime.reload(plan)
            _load_certificate(self._tls, plan)
        except UserError as error:
            self._runtime.reload_failed = True
            self._runtime.failed_reloads += 1
            action = "keeping the old policy, with the new keys if the file is valid"
            warn("reload_failed", cause=str(error), action=action)
        else:
            self._runtime.reload_failed = False
            note("reloaded")


def serve(options: Options) -> None:
    """The caller must block SIGHUP, so that one sent during the start waits for its handler."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    sys.setswitchinterval(_SWITCH_SECONDS)
    writer = start_logging(options.access_log)
    try:
        uvloop.run(_Service(options).run())
    finally:
        writer.stop()
