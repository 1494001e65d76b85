import pytest

from omni_serve.bench.listener import Listener


def listen(*pieces, first_audible=0):
    listener = Listener(asked_at=10, first_audible=first_audible)
    for total_seconds, now in pieces:
        listener.hear(total_seconds, now)
    return listener.first_sound, listener.has_gap


@pytest.mark.parametrize(("last_at", "has_gap"), [(12.5, False), (12.6, True)])
def test_it_hears_nothing_in_the_first_frame_and_has_no_buffer(last_at, has_gap):
    assert listen((0.08, 10.25), (1.58, 11), (2.58, last_at)) == (1, has_gap)


def test_a_wait_in_the_opening_silence_or_for_bytes_without_audio_is_no_gap():
    assert listen((0.5, 10.25), (1, 12), (1, 20), first_audible=0.5) == (2, False)
