"""A Realtime client that checks every event against the OpenAI SDK's types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

SERVER_EVENT = TypeAdapter(RealtimeServerEvent)
RATE = 24_000


def silence(ms):
    return np.zeros(RATE * ms // 1000, np.int16)


def milliseconds(samples):
    return 1000 * len(samples) / RATE


def audio_input(**fields):
    return {"audio": {"input": fields}}


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def types(events):
    """In order, with each run of one type given once."""
    kinds = [event["type"] for event in events]
    return [kind for index, kind in enumerate(kinds) if kinds[index - 1 : index] != [kind]]


def audio_in(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of_type(events, "response.output_audio.delta"))


def said(events):
    (part,) = events[-1]["response"]["output"][0]["content"]
    return part.get("transcript", part.get("text"))


@contextmanager
def call(server, query="", session=None, **options):
    with connect(f"ws://127.0.0.1:{server.port}/v1/realtime{query}", proxy=None, max_queue=None, **options) as socket:
        client = Client(socket)
        client.first = client.receive()
        if session:
            client.update(**session)
        yield client


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self):
        event = json.loads(self.socket.recv(timeout=120))
        SERVER_EVENT.validate_python(event)
        return event

    def until(self, kind):
        """Every event up to the first of that type."""
        events = [self.receive()]
        while events[-1]["type"] != kind:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def ask(self, kind, answer, **fields):
        self.send(kind, **fields)
        return self.until(answer)[-1]

    def refusal(self, kind, **fields):
        return self.ask(kind, "error", **fields)["error"]

    def update(self, **session):
        return self.ask("session.update", "session.updated", session=session)["session"]

    def append(self, *pieces, chunk_bytes=4801):
        """An odd size cuts samples in half."""
        data = b"".join(piece if isinstance(piece, bytes) else piece.tobytes() for piece in pieces)
        for start in range(0, len(data), chunk_bytes):
            self.send("input_audio_buffer.append", audio=base64.b64encode(data[start : start + chunk_bytes]).decode())

    def write(self, text, role="user", previous_item_id=None, **fields):
        item = {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]} | fields
        return self.ask(
            "conversation.item.create", "conversation.item.done", item=item, previous_item_id=previous_item_id
        )

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def speak_and_hear_the_start(self, samples):
        """The reply is cancelled at its first sound, since a talker with random weights would not end it."""
        self.append(samples)
        self.ask("input_audio_buffer.commit", "input_audio_buffer.committed")
        self.send("response.create", response={"max_output_tokens": 3})
        events = self.until("response.output_audio.delta")
        self.send("response.cancel")
        return events + self.until("response.done")

    def recall(self):
        """The request that the scripted model would get next, without the message that asks for it."""
        item_id = self.write("recall")["item"]["id"]
        body = json.loads(said(self.respond(conversation="none", output_modalities=["text"])))
        self.ask("conversation.item.delete", "conversation.item.deleted", item_id=item_id)
        return body | {"messages": body["messages"][:-1]}

    def history(self):
        return [(message["role"], message["content"]) for message in self.recall()["messages"][1:]]
