"""Reading replies."""

import json

import numpy as np


def sse(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def refusal(reply, status=400):
    """The error of a reply that has OpenAI's error shape."""
    assert reply.status_code == status, reply.content[:300]
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def tell(socket, kind, **fields):
    socket.send(json.dumps({"type": kind, **fields}))


def receive(socket):
    message = socket.recv(timeout=120)
    return message if isinstance(message, bytes) else json.loads(message)


def until(socket, kind):
    """Every message up to the first of that type."""
    messages = [receive(socket)]
    while isinstance(messages[-1], bytes) or messages[-1]["type"] != kind:
        messages.append(receive(socket))
    return messages


def samples_in(messages):
    return np.frombuffer(b"".join(message for message in messages if isinstance(message, bytes)), "<i2")


def events_in(messages, kind):
    return [message for message in messages if isinstance(message, dict) and message["type"] == kind]
