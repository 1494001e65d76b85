"""Chat and transcription requests, and what a model's adapter does with them."""
