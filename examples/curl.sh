#!/bin/sh
# Writes hello.mp3.
curl --fail-with-body --silent --show-error "${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}/audio/speech" \
    -H "Authorization: Bearer ${OPENAI_API_KEY:-none}" \
    -H "Content-Type: application/json" \
    -d '{"model": "tts-1", "voice": "alloy", "input": "Hello from omni-serve."}' \
    -o hello.mp3
