"""What Qwen3-TTS and Qwen3-Omni share: the talker's frame loop and the Code2Wav stage."""
