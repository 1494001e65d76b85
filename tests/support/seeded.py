"""Step-Audio 2's thinker, with a seed for the spoken replies that have none. A call cannot send one."""

import json

from msgspec.structs import replace

from omni_serve.models.step_audio2.fields import SpokenChatInput
from omni_serve.models.step_audio2.thinker import Thinker


class SeededThinker(Thinker):
    async def serve(self, llm, payload, onward, reply):
        if SpokenChatInput.matches(payload):
            request = SpokenChatInput.unpack(payload)
            payload = replace(request, body=json.dumps({"seed": 0} | json.loads(request.body)).encode()).pack()
        await super().serve(llm, payload, onward, reply)
