from contextlib import ExitStack

import pytest

from tests.support.server import Server

# The cache holds one long request or a few short ones, and prompts take several steps.
LIMITS = ("talker.max_context=384", "talker.kv_cache_tokens=384", "talker.max_step_tokens=32")
COMMON = (*LIMITS, "talker.max_concurrency=16", "talker.dtype=float32", "code2wav.dtype=float32")
SERVERS = {
    "custom_voice": ("custom_voice", "qwen3-tts"),
    "voice_design": ("voice_design", "qwen3-tts", "talker.max_batch=3", "talker.prefix_caching=false"),
    "base": ("base", "qwen3-tts-base"),
    "base_apart": ("base", "qwen3-tts-base", "reference.process=front", "code2wav.process=back"),
}


@pytest.fixture(scope="session")
def servers(tiny, tmp_path_factory):
    """Starts each server when it is first asked for, and returns it idle."""
    started = {}

    def get(name):
        if name not in started:
            task, shipped, *settings = SERVERS[name]
            server = Server.tapped(tmp_path_factory.mktemp(name), tiny[task], shipped, *COMMON, *settings)
            started[name] = stack.enter_context(server)
        started[name].wait_until_ready().wait_until_idle()
        started[name].drain_tap()
        return started[name]

    with ExitStack() as stack:
        yield get
