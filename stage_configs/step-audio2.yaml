# Step-Audio 2, which hears, and speaks in the voice of a reference clip.
version: 1
adapter: step_audio2
model: stepfun-ai/Step-Audio-2-mini
stages:
  - name: reference
    engine: batch
    network: step_audio2.reference
    input: request
  - name: thinker
    engine: vllm-text
    network: step_audio2.thinker
    input: reference
    max_step_tokens: 512  # The longest CUDA graph. Speech waits for each token, so a slower step would leave a gap.
  - name: flow
    engine: batch
    network: step_audio2.flow
    input: thinker
  - name: vocoder
    engine: batch
    network: step_audio2.vocoder
    input: flow
    dtype: float32  # As in the official implementation, even where its flow is in half precision.
