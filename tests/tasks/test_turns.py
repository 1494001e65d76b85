import asyncio
import time

import pytest

from omni_serve.tasks.admission import Admission
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.metrics import RequestMetrics
from omni_serve.tasks.speech.adapter import SpeechCapabilities
from omni_serve.tasks.speech.audio_output import SpeechContext
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.turns import LISTENER_LEAD, Turns


async def start(turns, order, name):
    await turns.wait_to_start()
    order.append(name)


async def send(turns, order, name, seconds_left):
    await turns.wait_to_send(time.monotonic() + seconds_left)
    order.append(name)


def test_listeners_running_low_go_first_then_newcomers_then_the_rest_by_deadline():
    async def main():
        turns, order = Turns(), []
        await asyncio.gather(
            start(turns, order, "new 1"),
            send(turns, order, "200 s", 200),
            send(turns, order, "100 s", 100),
            send(turns, order, "low", LISTENER_LEAD / 2),
            start(turns, order, "new 2"),
            start(turns, order, "new 3"),
        )
        return order

    assert asyncio.run(main()) == ["low", "new 1", "new 2", "new 3", "100 s", "200 s"]


def test_a_listener_does_not_wait_on_an_idle_server():
    async def main():
        order = []
        asyncio.get_running_loop().call_soon(order.append, "the next turn")
        await send(Turns(), order, "listener", 100)
        return list(order)

    assert asyncio.run(main()) == ["listener"]


def test_endless_newcomers_hold_a_listener_only_until_it_is_due():
    async def main():
        turns, order = Turns(), []

        async def flood():
            while True:
                await turns.wait_to_start()

        floods = [asyncio.create_task(flood()) for _ in range(3)]
        await asyncio.sleep(0)
        patient = asyncio.create_task(send(turns, order, "patient", 100))
        began = time.monotonic()
        await asyncio.wait_for(send(turns, order, "due soon", LISTENER_LEAD + 0.05), 30)
        waited, during_flood = time.monotonic() - began, list(order)
        for task in floods:
            task.cancel()
        await patient
        return waited, during_flood, order

    waited, during_flood, order = asyncio.run(main())
    assert waited >= 0.05
    assert (during_flood, order) == (["due soon"], ["due soon", "patient"])


def test_a_listener_who_leaves_while_waiting_holds_up_nobody():
    async def main():
        turns, order = Turns(), []
        newcomers = [asyncio.create_task(start(turns, order, "new")) for _ in range(3)]
        gone = asyncio.create_task(send(turns, order, "gone", 100))
        staying = asyncio.create_task(send(turns, order, "staying", 200))
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.wait_for(asyncio.gather(*newcomers, staying), 30)
        return order

    assert asyncio.run(main()) == ["new", "new", "new", "staying"]


def test_a_request_that_started_in_the_turn_before_still_counts_as_waiting():
    async def main():
        turns = Turns()
        await turns.wait_to_start()
        at_once = turns.has_newcomers
        await asyncio.sleep(0)
        return at_once, turns.has_newcomers

    assert asyncio.run(main()) == (True, False)


@pytest.mark.parametrize(
    ("fields", "live", "expected"),
    [
        ({"response_format": "pcm"}, True, ["new", "listener"]),
        ({"response_format": "wav", "speed": 0.9}, True, ["new", "listener"]),
        ({"response_format": "mp3"}, True, ["listener", "new"]),
        ({"response_format": "pcm"}, False, ["listener", "new"]),
    ],
)
def test_only_a_live_reply_without_a_codec_gives_way(fields, live, expected):
    async def main():
        admission, order = Admission(None), []
        speech = SpeechContext("model", SpeechCapabilities(sample_rate=24_000, summary=""), None, None)
        context = RequestContext("speech", RequestMetrics(), admission)
        tracker = speech.audio_output(context, SpeechOptions(**fields), live).tracker
        tracker.delivered(100)

        async def listen():
            await tracker.wait_for_turn()
            order.append("listener")

        await asyncio.gather(start(admission.turns, order, "new"), listen())
        return order

    assert asyncio.run(main()) == expected
