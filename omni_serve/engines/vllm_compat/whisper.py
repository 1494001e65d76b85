"""vLLM's Whisper, and the extension points with which we steer its decoder and read its cross-attention."""

from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.models.whisper import (
    WhisperDummyInputsBuilder,
    WhisperForConditionalGeneration,
    WhisperMultiModalProcessor,
    WhisperProcessingInfo,
)
from vllm.v1.worker.gpu.model_states.encoder_decoder import EncoderDecoderModelState
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

__all__ = [
    "EncoderDecoderModelState", "LogitsProcessor", "WhisperDummyInputsBuilder", "WhisperForConditionalGeneration",
    "WhisperMultiModalProcessor", "WhisperProcessingInfo", "tensor_model_parallel_all_gather",
]  # fmt: skip
