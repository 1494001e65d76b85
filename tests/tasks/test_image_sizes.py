"""A size that a model does not make is refused, with one that it does."""

import random

import pytest

from omni_serve.errors import InvalidRequestError
from omni_serve.models.bagel.adapter import BagelAdapter
from omni_serve.models.diffusers_pipeline.adapter import PipelineAdapter
from omni_serve.models.minimax_h3.adapter import MiniMaxH3Adapter
from omni_serve.models.sana.adapter import SanaVideoAdapter
from omni_serve.tasks.image.request import DiffusionRequest

BAGEL = BagelAdapter(None).capabilities
H3 = MiniMaxH3Adapter.capabilities


def complaint(capabilities, size):
    try:
        capabilities.check(DiffusionRequest(prompt="A", size=size))
    except InvalidRequestError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("capabilities", "size", "ending"),
    [
        (H3, "720x1280", "must divide by 32. Try 704x1280."),
        (H3, "1792x1024", "may have 1,032,192 pixels. Try 1344x768."),
        (BAGEL, "1216x832", "at most 1024. Try 1024x688."),
    ],
)
def test_the_refusal_gives_the_rule_and_a_size_of_that_shape(capabilities, size, ending):
    assert complaint(capabilities, size).endswith(ending)


@pytest.mark.parametrize("capabilities", [H3, BAGEL, PipelineAdapter.capabilities, SanaVideoAdapter.capabilities])
def test_every_suggested_size_is_taken(capabilities):
    rng = random.Random(0)
    for _ in range(1000):
        width = rng.randint(64, rng.choice([200, 3840]))
        height = rng.randint(max(64, -(-width // 3)), min(3840, 3 * width))
        if message := complaint(capabilities, f"{width}x{height}"):
            assert complaint(capabilities, message.split()[-1].rstrip(".")) is None
