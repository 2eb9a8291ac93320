"""Streams a two-turn conversation.

Usage: python examples/streaming_chat.py [HOST:PORT]
"""

import sys

from kvrelay import Client

with Client(*sys.argv[1:]) as client:
    messages = [{"role": "system", "content": "Answer in one or two sentences."}]
    for question in ("What is the capital of France?", "What is that city known for?"):
        messages.append({"role": "user", "content": question})
        print(f"> {question}")
        answer = ""
        for delta in client.stream(messages, max_tokens=60, temperature=0):
            print(delta.text, end="", flush=True)
            answer += delta.text
        print()
        messages.append({"role": "assistant", "content": answer})
