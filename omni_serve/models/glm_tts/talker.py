"""The talker: a Llama that continues the reference clip's codes, 25 a second, by repetition-aware sampling.

Only the codes and the end token are scored, a third of the vocabulary. The official implementation scores every token,
and cannot turn any other one into speech. A frame is 0 for the end, and otherwise 1 more than its code.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import asdict
from numpy.typing import NDArray

from omni_serve.engines.ar.code_table import CodeTableNetwork
from omni_serve.engines.ar.network import Attend, SamplingBatch
from omni_serve.engines.ar.request import FrameRequest, Prompt
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.padded_decoder import PaddedHead
from omni_serve.layers.penalties import RecentCodes
from omni_serve.layers.sampling import redraw_repeats, sample_nucleus, sample_unfiltered
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights
from omni_serve.models.glm_tts import files
from omni_serve.models.glm_tts.blocks import PlayableCodes
from omni_serve.models.glm_tts.config import CODE_RATE, LlamaConfig, SpeechTokenizerConfig
from omni_serve.models.glm_tts.fields import FlowPrompt, TalkerInput
from omni_serve.models.glm_tts.tokenizer import AddedTokens
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_END = 0
_REPEAT_WINDOW = 10


class Talker(CodeTableNetwork):
    frame_seconds = 1 / CODE_RATE
    least_speed = 2.5  # See `GRADUAL_BLOCKS`.
    num_sampling_params = 3
    """The temperature, top-k and top-p of the first draw. The second, for a repeat, is always unfiltered."""

    def __init__(self, context: StageContext) -> None:
        config = LlamaConfig.read(context.folder)
        tokens = AddedTokens.read(context.folder)
        weights = Weights.open(context.folder / files.LLM_WEIGHTS, context.device, context.dtype)
        embed_tokens = weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        # A token's row is 1 more than its id, after the zero row, so a frame's row is the first code's id more.
        self._first_code_id = tokens.codes.start
        super().__init__(
            table=F.pad(embed_tokens, (0, 0, 1, 0)), codebook_offsets=np.array([self._first_code_id]), end_code=_END
        )
        self.num_draws = 2

        layers = (weights / "model.layers" / index for index in range(config.num_hidden_layers))
        self._layers = [DecoderLayer(layer, config) for layer in layers]
        self._norm = weights.take("model.norm.weight", config.hidden_size)
        self._norm_eps = config.rms_norm_eps
        lm_head = embed_tokens if config.tie_word_embeddings else weights.take("lm_head.weight", *embed_tokens.shape)
        self._lm_head = PaddedHead(lm_head[[tokens.end_of_audio, *tokens.codes]])
        weights.finish()
        self._recent = RecentCodes(context.max_concurrency, _REPEAT_WINDOW, weights.device)

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        return LlamaConfig.read(folder).plain()

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = LlamaConfig.read(folder)
        itemsize = getattr(torch, dtype).itemsize
        num_codes = SpeechTokenizerConfig.read(folder).quantize_vocab_size
        backbone = Weights.open(folder / files.LLM_WEIGHTS, "cpu", dtype) / "model"
        return Footprint(
            fixed=backbone.nbytes + num_codes * config.hidden_size * itemsize,
            per_stream=12 * num_codes * torch.float32.itemsize,  # The logits, at each step of the two draws.
            per_token=config.kv_elements_per_token * itemsize,
            tokens_per_stream=640,  # A clip of ten seconds, the text, and twelve seconds of speech.
        )

    def read_request(self, payload: Payload) -> FrameRequest:
        segment = TalkerInput.unpack(payload)
        clip = segment.encoded_clip()
        flow_prompt = FlowPrompt(
            **asdict(clip),
            seed=segment.seed,
            block_sizes=segment.block_sizes,
        )
        rows = 1 + np.concatenate([segment.text_ids, self._first_code_id + clip.reference_codes[:, 0]])
        return FrameRequest(
            prompt=Prompt(np.column_stack([rows, np.zeros_like(rows)])),
            min_frames=segment.min_frames,
            max_frames=segment.max_frames,
            seed=segment.seed,
            sampling_params=np.array([segment.sampling] * self.num_draws, np.float32),
            header=flow_prompt.pack(),
            count_playable=PlayableCodes(segment.block_sizes) if segment.block_sizes else None,
        )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            layer.finish(x, attend(index, layer.qkv(x), layer.rotary, positions))
        return F.rms_norm(x, x.shape[1:], self._norm, self._norm_eps)

    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        logits = self._lm_head(hidden)
        logits[:, _END].masked_fill_(~batch.may_end, -torch.inf)
        frames = redraw_repeats(
            self._recent,
            slots=batch.slots,
            frames=batch.frame_indices,
            drawn=sample_nucleus(logits, batch.sampling_params[:, 0]),
            redrawn=sample_unfiltered(logits, batch.uniforms[:, 1]),
        )
        return frames[:, None]

    def resume(self, slot: int, request: FrameRequest, frames: NDArray[np.int64]) -> None:
        self._recent.restore(slot, frames[:, 0])

    def pack_frames(self, frames: NDArray[np.int64]) -> Payload:
        return Codes(frames - 1).pack()
