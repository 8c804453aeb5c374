"""Write and read the messages of shares. All but marks are authenticated by the secret that both ends have.

A stamp is also encrypted, since an engine's error may quote it to a tenant, and its slot counts others' requests.
"""

import hmac
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from partywall.controls.core.plugin import SECRET_VARIABLE
from partywall.controls.shares.core.controller import Controller
from partywall.controls.shares.core.messages import VERSION, Mark, Order, Stamp, Status

T = TypeVar("T")
_SLOT_DIGITS = 10


class Seal:
    """A sealed message is good for one type of message, and one version."""

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"partywall shares %d" % VERSION, "sha256")
        self._cipher = AESSIV(hmac.digest(self._key, b"stamps", "sha512"))

    def close(self, message: Order | Status) -> bytes:
        body = msgspec.json.encode(message)
        return b"%d %b %b" % (VERSION, self._code(type(message), body), body)

    def open(self, kind: type[T], sealed: bytes) -> T:
        """Raises `ValueError` with the cause."""
        version, _, rest = sealed.partition(b" ")
        code, _, body = rest.partition(b" ")
        if version != b"%d" % VERSION:
            raise ValueError(f"it does not speak version {VERSION}; install one release of Partywall on both sides")
        if not hmac.compare_digest(code, self._code(kind, body)):
            raise ValueError(f"its {SECRET_VARIABLE} is not the same")
        return msgspec.json.decode(body, type=kind)

    def write_stamp(self, stamp: Stamp) -> str:
        filler = b" " * (_SLOT_DIGITS - len(str(stamp.slot)))
        return self._cipher.encrypt(msgspec.json.encode(stamp) + filler, None).hex()

    def read_stamp(self, text: object) -> Stamp | None:
        try:
            return msgspec.json.decode(self._cipher.decrypt(bytes.fromhex(str(text)), None), type=Stamp)
        except (ValueError, InvalidTag):
            return None

    def answer(self, controller: Controller, sealed: bytes, clock: Callable[[], int]) -> tuple[int, bytes]:
        """Returns the HTTP status and body that answer a sealed order. Calls must not overlap."""
        try:
            return 200, self.close(controller.answer(self.open(Order, sealed), clock))
        except ValueError as error:
            return 403, str(error).encode()

    def _code(self, kind: type, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%b\0%b" % (kind.__name__.encode(), body), "sha256").hex().encode()


# Most of a step's marks are alike, so each is written and read once.
@lru_cache(maxsize=64)
def write_mark(mark: Mark) -> str:
    written = {name: value for name, value in vars(mark).items() if value != getattr(Mark, name, None)}
    return msgspec.json.encode(written).decode()


@lru_cache(maxsize=256)
def read_marks(text: bytes) -> tuple[Mark, ...]:
    """Parse a JSON list of marks without its brackets. Raises `ValueError` for what no scheduler writes."""
    written = msgspec.json.decode(b"[%b]" % text, type=list[dict[str, object]])
    if any(fields.keys() - Mark.__annotations__.keys() for fields in written):
        raise ValueError("a mark has an unknown field")
    return msgspec.convert(written, tuple[Mark, ...])
