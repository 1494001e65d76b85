"""The public names for a package that adds a model."""

from omni_serve.checkpoints import Source
from omni_serve.engines.batch.network import Output
from omni_serve.engines.batch.threaded import ThreadedNetwork
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.models.family import ModelFamily
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.payload import Fields, Payload
from omni_serve.pipeline.stage import Footprint, Setting
from omni_serve.speech.adapter import Abilities, Likeness, Plan, SpeechAdapter
from omni_serve.speech.request import SpeechOptions
from omni_serve.text.splitter import Words

__all__ = [
    "Abilities",
    "Audio",
    "Fields",
    "Footprint",
    "InvalidRequestError",
    "Likeness",
    "ModelFamily",
    "Output",
    "Payload",
    "PipelineConfig",
    "Plan",
    "Setting",
    "Source",
    "SpeechAdapter",
    "SpeechOptions",
    "StartupError",
    "ThreadedNetwork",
    "Words",
]
