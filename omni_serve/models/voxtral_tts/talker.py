"""Voxtral TTS's talker: a Mistral decoder that picks each frame's semantic code, and a flow for the acoustic codes."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.ar.code_table import CodeTableNetwork
from omni_serve.engines.ar.network import Attend, SamplingBatch
from omni_serve.engines.ar.request import FrameRequest, Prompt
from omni_serve.kernels.linear import Linear
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.flow_matching import gaussian_noise
from omni_serve.layers.shape import TransformerShape
from omni_serve.models.voxtral_tts.acoustic_transformer import NUM_TOKENS, AcousticTransformer
from omni_serve.models.voxtral_tts.config import END_CODE, NUM_SPECIAL_CODES, Params
from omni_serve.models.voxtral_tts.fields import TalkerInput
from omni_serve.models.voxtral_tts.files import voice_lengths
from omni_serve.models.voxtral_tts.weights import CODEC, LAYER_NAMES, load_voice, open_weights
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_FIRST_TOKEN_ROW = 1


class Talker(CodeTableNetwork):
    """Its table has a zero row, the text tokens, the codebooks, and then the rows of every voice's embedding.

    So a voice is only a run of ids in the prompt, and all requests in one voice share that part of the KV cache.
    """

    num_sampling_params = 1  # `cfg_alpha`, which is the same for every draw.

    def __init__(self, context: StageContext) -> None:
        params = Params.read(context.folder)
        weights = open_weights(context.folder, context.device, context.dtype)
        self._config = params.audio
        codebook_sizes = self._config.codebook_sizes
        embeddings = weights / "mm_audio_embeddings"
        first_code_row = _FIRST_TOKEN_ROW + params.vocab_size
        code_rows = _padded_rows(sum(codebook_sizes))
        table = [
            torch.zeros(_FIRST_TOKEN_ROW, params.dim, dtype=weights.dtype, device=weights.device),
            embeddings.take("tok_embeddings.weight", params.vocab_size, params.dim),
            embeddings.take("audio_codebook_embeddings.embeddings.weight", code_rows, params.dim),
        ]
        self._voice_rows = {}
        for voice, length in voice_lengths(context.folder, params).items():
            self._voice_rows[voice] = sum(map(len, table)) + np.arange(length)
            table.append(load_voice(context.folder, voice, length, params.dim).to(weights.device, weights.dtype))
        super().__init__(
            table=torch.cat(table),
            codebook_offsets=first_code_row + np.cumsum([0, *codebook_sizes[:-1]]),
            end_code=END_CODE,
        )
        del table  # Its memory is then free for the layers.
        self.frame_seconds = params.codec.frame_seconds
        self.num_draws = 2 * self._config.n_acoustic_codebook

        self._layers = [
            DecoderLayer(weights / "layers" / index, params.backbone, names=LAYER_NAMES)
            for index in range(params.n_layers)
        ]
        self._norm = weights.take("norm.weight", params.dim)
        self._norm_eps = params.norm_eps
        acoustic = weights / "acoustic_transformer"
        head = acoustic.take("semantic_codebook_output.weight", _padded_rows(codebook_sizes[0]), params.dim)
        self._semantic_codebook_output = Linear(head)
        self._acoustic_transformer = AcousticTransformer(acoustic, self._config)
        weights.finish(f"{CODEC}.")

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        return Params.read(folder).backbone

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        params = Params.read(folder)
        weights = open_weights(folder, "cpu", dtype)
        itemsize = weights.dtype.itemsize
        voices = sum(voice_lengths(folder, params).values()) * params.dim * itemsize
        # With guidance, a stream is two sequences in the acoustic transformer. The widest activations of a token
        # are in the MLP: the gate, the up projection and their product.
        acoustic = params.audio.acoustic_transformer_args
        activations = 2 * NUM_TOKENS * (4 * acoustic.hidden_dim + 4 * acoustic.dim) * itemsize
        return Footprint(
            fixed=weights.nbytes - (weights / CODEC).nbytes + voices,
            # Its CUDA graphs keep up to three times that: vLLM's allocator settings let few sizes share a block.
            per_stream=3 * activations,
            per_token=params.backbone.kv_elements_per_token * itemsize,
        )

    def read_request(self, payload: Payload) -> FrameRequest:
        talker_input = TalkerInput.unpack(payload)
        rows = np.zeros((len(talker_input.prompt_ids), 1 + self.frame_size), np.int64)
        rows[:, 0] = _FIRST_TOKEN_ROW + talker_input.prompt_ids
        rows[talker_input.prompt_ids == self._config.audio_token_id, 0] = self._voice_rows[talker_input.voice]
        return FrameRequest(
            prompt=Prompt(rows),
            min_frames=talker_input.min_frames,
            max_frames=talker_input.max_frames,
            seed=talker_input.seed,
            sampling_params=np.full((self.num_draws, 1), talker_input.cfg_alpha, np.float32),
        )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            layer.finish(x, attend(index, layer.qkv(x), layer.rotary, positions))
        return F.rms_norm(x, x.shape[1:], self._norm, self._norm_eps)

    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        # The candidates run from the end code to the codebook's last, without the empty code and the head's padding.
        logits = self._semantic_codebook_output(hidden)[:, END_CODE : self._config.codebook_sizes[0]]
        logits[:, 0].masked_fill_(~batch.may_end, -math.inf)
        best_logits, best = logits.max(1, keepdim=True)

        cfg_alpha = batch.sampling_params[:, 0, :1]
        values = self._acoustic_transformer(hidden, gaussian_noise(batch.uniforms), cfg_alpha)
        # Finite scalar quantization: evenly spaced levels from -1 to 1.
        levels = ((values.clamp(-1, 1) + 1) / 2 * (self._config.acoustic_codebook_size - 1)).round().long()
        codes = torch.cat([END_CODE + best, NUM_SPECIAL_CODES + levels], 1)
        return torch.where(torch.cat([best_logits.float(), values], 1).isfinite(), codes, -1)

    def pack_frames(self, frames: NDArray[np.int64]) -> Payload:
        return Codes(frames - NUM_SPECIAL_CODES).pack()


def _padded_rows(rows: int) -> int:
    """The checkpoint pads its audio embeddings and its semantic head to a multiple of 128 rows."""
    return -(-rows // 128) * 128
