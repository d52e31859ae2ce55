"""Have one model play two people in a discussion, without Agent.

    python examples/personas.py "Should we rewrite the billing system?"

A model sees only the list of messages that you send it, so each persona gets its own list. That list has the persona's
private instructions, its own lines as the model's replies, and the other's lines as the user's messages.
"""

import os
import sys

from sekisho.models import resolve
from sekisho.transcript import Message, Reply, System, User

BRIEFS = {
    "Aki": "You are Aki, an optimist who wants to start today. Answer in one or two sentences.",
    "Ben": "You are Ben, a sceptic who worries about cost. Answer in one or two sentences.",
}


def context_of(name: str, topic: str, conversation: list[tuple[str, Reply]]) -> list[Message]:
    lines = [reply if speaker == name else User(f"{speaker}: {reply.text}") for speaker, reply in conversation]
    return [System(BRIEFS[name]), User(f"The topic: {topic}"), *lines]


def discuss(topic: str, rounds: int = 2) -> None:
    model = resolve(os.environ.get("SEKISHO_MODEL") or "local")
    conversation: list[tuple[str, Reply]] = []
    for name in [*BRIEFS] * rounds:
        reply = model.complete(context_of(name, topic, conversation))
        conversation.append((name, reply))
        print(f"{name}: {reply.text or reply.error}")


if __name__ == "__main__":
    discuss(" ".join(sys.argv[1:]) or "Should we rewrite the billing system?")
