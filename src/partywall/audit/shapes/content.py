"""Everything in a request that follows from its canary: texts, names, a schema, a picture and a sound."""

import base64
import io
import random
import wave
from dataclasses import dataclass

from PIL import Image

from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json
from partywall.wire.words import WORDS, random_text

_PARAGRAPH_WORDS = 64
_TYPES = ("string", "integer", "number", "boolean")
# Larger schemas and pictures take longer to compile or to encode, so a hit shows on a noisier server.
_PROPERTIES, _PIXELS = (5, 40), (112, 448)
_SOUND_RATE, _SOUND_BYTES = 16_000, 8000


@dataclass(frozen=True)
class Content:
    canary: str
    route: str
    shape: frozenset[str]
    words: int
    """Each text other than the prompt has this many words."""

    def rng(self, place: str) -> random.Random:
        return random.Random(f"{place} {self.canary}")

    def name(self, place: str) -> str:
        return "_".join(self.rng(place).sample(WORDS, 5))

    def text(self, place: str, words: int | None = None) -> str:
        rng, total = self.rng(place), words or self.words
        sizes = (min(_PARAGRAPH_WORDS, total - start) for start in range(0, total, _PARAGRAPH_WORDS))
        return "\n\n".join(random_text(rng, size) for size in sizes)

    def said(self, text: str) -> str | list[Json]:
        """Wrap the text as a turn's content: a string, or a list of parts if the shape asks for one."""
        if not self.shape & {"parts", "cache-control"}:
            return text
        mark = {"cache_control": {"type": "ephemeral"}} if "cache-control" in self.shape else {}
        return [{"type": "input_text" if self.route == "responses" else "text", "text": text} | mark]

    def turns(self, *turns: Json) -> Json:
        return {DIALECTS[self.route].prompt_field: list(turns)}

    def exchange(self, asked: str | list[Json], answered: str = "Yes.") -> Json:
        """Build a user turn and its answer, since some chat templates need the roles to alternate."""
        return self.turns({"role": "user", "content": asked}, {"role": "assistant", "content": answered})

    def schema(self, place: str) -> Json:
        rng, count = self.rng(place), _PROPERTIES["long" in self.shape]
        properties = {"_".join(rng.sample(WORDS, 3)): {"type": _TYPES[i % len(_TYPES)]} for i in range(count)}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    def choices(self, place: str) -> list[str]:
        return list(self.schema(place)["properties"])

    def picture(self) -> str:
        """Returns a PNG of a few large squares, in base64."""
        side, file = _PIXELS["long" in self.shape], io.BytesIO()
        squares = Image.frombytes("RGB", (4, 4), self.rng("picture").randbytes(48))
        squares.resize((side, side), Image.Resampling.NEAREST).save(file, "PNG", compress_level=1)
        return base64.b64encode(file.getvalue()).decode()

    def sound(self) -> str:
        """Returns a WAV of noise, in base64."""
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, _SOUND_RATE, 0, "NONE", ""))
            sound.writeframes(self.rng("sound").randbytes(_SOUND_BYTES))
        return base64.b64encode(file.getvalue()).decode()
