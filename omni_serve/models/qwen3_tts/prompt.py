"""The layout of the talker's prompt. Each position is the sum of a text token's embedding and some codes' embeddings.

In order, the prompt holds the instruction and the role, the codec's tags for language and speaker, the text if it is
given up front, and the codec's BOS followed by any reference codes. Otherwise the text is streamed: one token is
added to each audio position, first in the prompt and then to each generated frame.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_serve.models.qwen.fields import NO_TOKEN
from omni_serve.models.qwen3_tts.config import ModelConfig
from omni_serve.models.qwen3_tts.fields import TalkerInput


@dataclass(frozen=True, slots=True)
class Layout:
    ids: NDArray[np.int64]
    """[positions, 1 + groups]: a text token id, then a code for each group. Any of them may be NO_TOKEN."""
    speaker_position: int
    """The position to which a cloned voice's x-vector is added."""
    text_queue: NDArray[np.int64]
    """The text token to add to each generated frame. Once the text is complete, the last one repeats."""


def build_prompt(talker_input: TalkerInput, config: ModelConfig) -> Layout:
    text_ids, first_codes, speaker_position, text_queue = _lay_out(talker_input, config)
    ids = np.full((len(text_ids), 1 + config.talker_config.num_code_groups), NO_TOKEN, np.int64)
    ids[:, 0] = text_ids
    ids[:, 1] = first_codes
    if (reference := talker_input.reference_codes) is not None:
        ids[len(ids) - len(reference) :, 1:] = reference
    return Layout(ids, speaker_position, np.array(text_queue, np.int64))


def prompt_length(talker_input: TalkerInput, config: ModelConfig) -> int:
    return len(_lay_out(talker_input, config)[0])


def _lay_out(talker_input: TalkerInput, config: ModelConfig) -> tuple[list[int], list[int], int, list[int]]:
    """Each position's text token and first code, the speaker's position, and the text queue. No reference codes."""
    talker = config.talker_config
    text_pad = config.tts_pad_token_id
    tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
    if talker_input.language_id is not None:
        tags = [talker.codec_think_id, talker.codec_think_bos_id, talker_input.language_id, talker.codec_think_eos_id]
    if config.tts_model_type != "voice_design":
        tags.append(NO_TOKEN if talker_input.speaker_id is None else talker_input.speaker_id)
    header = talker_input.instruction_ids.tolist() + talker_input.role_ids.tolist()
    text_ids = header + [text_pad] * len(tags) + [config.tts_bos_token_id]
    first_codes = [NO_TOKEN] * len(header) + tags + [talker.codec_pad_id]

    text_is_complete = talker_input.length is not None
    text = talker_input.text_ids.tolist()
    if text_is_complete:
        text.append(config.tts_eos_token_id)
    if talker_input.text_up_front:
        text_ids += text
        first_codes += [talker.codec_pad_id] * len(text)
        text = []
    reference = talker_input.reference_codes
    audio_positions = 1 if reference is None else 1 + len(reference)
    text_ids += text[:audio_positions] + [text_pad] * (audio_positions - len(text))
    first_codes += [talker.codec_bos_id] * audio_positions
    text_queue = text[audio_positions:] + ([text_pad] if text_is_complete else [])
    return text_ids, first_codes, len(header) + len(tags) - 1, text_queue
