"""The device's options, the file through which they reach the worker, and when each step ends."""

import json
import math
import random
from dataclasses import asdict, dataclass

from tools.standin.cost import MIXED_MS, step_ms

FOLDER_VARIABLE = "STANDIN_FOLDER"
OPTIONS_FILE, PID_FILE = "device.json", "core.pid"


@dataclass(frozen=True)
class Options:
    noise: float = 0.0
    """The standard deviation of the logarithm of a step's time. The mean time stays the same."""
    slowdown: float = 1.0
    pause_every: float = 0.0
    pause_for: float = 0.0
    """Seconds, as is `pause_every`."""
    experts: bool = False
    graphs: bool = False
    mixed_ms: float = MIXED_MS
    follows_batch: bool = True
    """Text and logprobs follow the shape of the batch, unless VLLM_BATCH_INVARIANT is 1."""
    varies_at_chunk: int = 0
    """Even then they change beside a chunk of just so many tokens."""
    acceptance: float = 0.6
    """The chance that a draft is accepted, if those before it were."""
    ignores_seeds: bool = False
    paused_until: float = 0.0
    """On the monotonic clock, which all processes share."""
    rewinds: int = 0
    """The shared random stream starts again whenever this changes."""

    def __post_init__(self):
        for name, value in asdict(self).items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"the device's `{name}` must be a number, 0 or more, and is {value!r}")
        if self.acceptance > 1:
            raise ValueError("the device's `acceptance` must be 1 or less")
        if self.pause_every and not 0 < self.pause_for < self.pause_every:
            raise ValueError("the device's `pause_for` must be above 0 and below its `pause_every`")

    def write(self, folder):
        (draft := folder / "next.json").write_text(json.dumps(asdict(self)))
        draft.replace(folder / OPTIONS_FILE)


class OptionsReader:
    def __init__(self, folder):
        self._path, self._text = folder / OPTIONS_FILE, None

    def read(self):
        if (text := self._path.read_bytes()) != self._text:
            self._text, self._options = text, Options(**json.loads(text))
        return self._options


class Timeline:
    """Steps run one after another, while the host goes on."""

    def __init__(self):
        self._free_at, self._noise = 0.0, random.Random(0)

    def queue(self, options, now, tokens, context=0, attention=0, chunks=0):
        """Returns the time at which the step ends."""
        start = max(now, self._free_at, options.paused_until)
        if options.pause_every:
            start += max(0, options.pause_for - start % options.pause_every)
        bends = {"experts": options.experts, "graphs": options.graphs, "mixed_ms": options.mixed_ms}
        seconds = step_ms(tokens, context, attention, chunks, **bends) / 1000
        noise = self._noise.lognormvariate(-(options.noise**2) / 2, options.noise)
        self._free_at = start + seconds * options.slowdown * noise
        return self._free_at
