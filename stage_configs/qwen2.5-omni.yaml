# Qwen2.5-Omni on one GPU. The 3B fits a card of 24 GB.
version: 1
adapter: qwen2_5_omni
model: Qwen/Qwen2.5-Omni-7B
stages:
  - name: thinker
    engine: vllm-text
    network: qwen2_5_omni.thinker
    input: request
    max_step_tokens: 512  # The longest CUDA graph. Speech waits for each token, so a slower step would leave a gap.
  - name: talker
    engine: vllm
    network: qwen2_5_omni.talker
    input: thinker
    max_context: 12320  # The thinker's, and 4,096 codes.
  - name: flow
    engine: batch
    network: qwen2_5_omni.flow
    input: talker
  - name: vocoder
    engine: batch
    network: qwen2_5_omni.vocoder
    input: flow
    dtype: float32  # As in transformers.
