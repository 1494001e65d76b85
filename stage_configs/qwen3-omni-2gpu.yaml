# Qwen3-Omni with the thinker on one GPU of 80 GB, and the rest on a second.
version: 1
adapter: qwen3_omni
model: Qwen/Qwen3-Omni-30B-A3B-Instruct
stages:
  - name: thinker
    engine: vllm-text
    network: qwen3_omni.thinker
    input: request
    max_step_tokens: 512  # The longest CUDA graph. Speech waits for each token, so a slower step would leave a gap.
  - name: talker
    engine: vllm
    network: qwen3_omni.talker
    input: thinker
    max_context: 12320  # The thinker's, and 4,096 frames.
    device: cuda:1
  - name: code2wav
    engine: batch
    network: qwen3_omni.code2wav
    input: talker
    device: cuda:1
