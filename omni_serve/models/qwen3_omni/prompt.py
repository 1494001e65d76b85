"""The layout of the talker's prompt: the user's turns, then the opening of the reply."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_serve.models.qwen.fields import NOTHING
from omni_serve.models.qwen3_omni.config import ModelConfig
from omni_serve.models.qwen3_omni.fields import Handover


@dataclass(frozen=True, slots=True)
class Layout:
    ids: NDArray[np.int64]  # [positions, 1 + groups]
    media: dict[int, int]  # from a position to its row of the thinker's hidden states
    places: NDArray[np.int64]  # [positions, 3]
    text_queue: NDArray[np.int64]


def lay_out(handover: Handover, config: ModelConfig) -> Layout:
    ids, talker, everywhere = handover.ids, config.talker_config, np.arange(len(handover.ids))
    turn_starts = np.maximum.accumulate(np.where(ids == config.im_start_token_id, everywhere, 0))
    roles = ids[turn_starts + 1]
    users, reply = np.flatnonzero(roles == config.user_token_id), ids[turn_starts[-1] :].tolist()
    if roles[-1] != config.assistant_token_id:
        raise ValueError("the chat template did not open the assistant's turn")

    tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, handover.speaker_id]
    opening = [*reply[:3], *[config.tts_pad_token_id] * 4, config.tts_bos_token_id, reply[3]]
    laid = np.full((len(users) + len(opening), 1 + talker.num_code_groups), NOTHING, np.int64)
    laid[:, 0] = [*np.where(np.isin(users, handover.media_positions), NOTHING, ids[users]), *opening]
    laid[-6:, 1] = [*tags, talker.codec_pad_id, talker.codec_bos_id]
    ours = {position: index for index, position in enumerate(users.tolist())}
    media = {ours[at]: row for row, at in enumerate(handover.media_positions.tolist()) if at in ours}

    # An image's positions share one time and spread over its height and width. Text counts on from its far side.
    places = np.arange(len(laid)).repeat(3).reshape(-1, 3)
    for first, height, width in handover.images:
        if first in ours:
            start, stop = ours[first], ours[first] + height * width
            places[start:stop] = places[start, 0] + np.indices((1, height, width)).reshape(3, -1).T
            places[stop:] -= height * width - max(height, width)
    return Layout(laid, media, places, np.array(reply[4:], np.int64))
