# MiniCPM-o 4.5, which hears and sees, and speaks in the voice of a reference clip.
version: 1
adapter: minicpm_o
model: openbmb/MiniCPM-o-4_5
stages:
  - name: reference
    engine: batch
    network: minicpm_o.reference
    input: request
  - name: thinker
    engine: vllm-text
    network: minicpm_o.thinker
    input: reference
    max_step_tokens: 512  # The longest CUDA graph. Speech waits for each token, so a slower step would leave a gap.
  - name: talker
    engine: vllm
    network: minicpm_o.talker
    input: thinker
    max_context: 4096  # The reply's tokens and its codes.
  - name: flow
    engine: batch
    network: minicpm_o.flow
    input: talker
  - name: vocoder
    engine: batch
    network: minicpm_o.vocoder
    input: flow
    dtype: float32  # As in the official implementation, even where its flow is in half precision.
