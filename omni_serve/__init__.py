"""A speech and omni-modal inference server with an OpenAI-compatible API."""
