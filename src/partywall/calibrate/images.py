"""Time the largest image that is to be served: in the API server, and in the step that encodes it."""

import base64
import io
import math
import statistics
from collections.abc import Awaitable, Callable

from PIL import Image

from partywall.calibrate.driver import Driver
from partywall.calibrate.share_load import Load, MarkedReply
from partywall.calibrate.step_fit import Timed
from partywall.controls.shares.core.step_cost import StepCost
from partywall.gateway.refusal import Refusal
from partywall.wire.media import WIDEST_ASPECT
from partywall.wire.shape import Json

_USUAL_MEGAPIXELS, _FEWEST_MEGAPIXELS = 2.1, 0.1
# A model that cuts an image into tiles makes more of them for some shapes.
_ASPECTS, _TRIES, _MARGIN = (1, WIDEST_ASPECT), 3, 1.25
StepsOf = Callable[[Awaitable[object]], Awaitable[list[Timed]]]


async def time_images(driver: Driver, load: Load, cost: StepCost, steps_of: StepsOf) -> tuple[float, float, float]:
    """Returns the megapixels, the allowance in seconds and the encoding in ms, or zeros if no image is accepted."""

    async def send(megapixels: float, aspect: float, looks_up: bool = False) -> MarkedReply:
        part: Json = {"type": "image_url", "image_url": {"url": _noise(driver, megapixels, aspect)}}
        return await load.send([part], 1, looks_up=looks_up)

    ticks = driver.plan.config.ticks
    megapixels = (ticks and ticks.image_megapixels) or _USUAL_MEGAPIXELS
    while True:
        try:
            await send(megapixels, _ASPECTS[-1])
            break
        except Refusal as refusal:
            if refusal.code != "engine_rejected":
                raise
        if (megapixels := round(megapixels / 2, 2)) < _FEWEST_MEGAPIXELS:
            return 0.0, 0.0, 0.0
    encoding = [0.0]
    for aspect in _ASPECTS:
        steps = [step for _ in range(_TRIES) for step in await steps_of(send(megapixels, aspect))]
        encoding.append(statistics.median([ms - cost.of(work) for work, ms in steps if work.images] or [0.0]))
    # A look-up is answered in the first step that sees it, and encodes nothing.
    waits = [(await send(megapixels, aspect, looks_up=True)).to_mark for aspect in _ASPECTS * _TRIES]
    return megapixels, _MARGIN * max(waits), _MARGIN * max(encoding)


def _noise(driver: Driver, megapixels: float, aspect: float) -> str:
    """Returns a data URL of noise, which does not compress, so no image of its size is slower to send or decode."""
    height, file = math.isqrt(int(1e6 * megapixels / aspect)), io.BytesIO()
    size = int(aspect * height), height
    Image.frombytes("RGB", size, driver.rng.randbytes(3 * math.prod(size))).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
