import gc

from partywall.controls.padding.buffer import ReplyBuffer
from partywall.wire.dialect import Heading
from partywall.wire.routes import CHAT


def test_buffered_text_gives_the_garbage_collector_nothing_to_walk():
    buffer, before = ReplyBuffer(CHAT, Heading("id", 0, "model"), None), len(gc.get_objects())
    for number in range(1000):
        buffer.add({"choices": [{"delta": {"content": f" {number}"}}]})
    assert buffer.units == 1000 and len(gc.get_objects()) - before < 50
    assert buffer.take(2).count(b'" 0 1"') == 1 and b'" 2"' in buffer.take(3)
