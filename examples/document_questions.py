"""Asks several questions about one long document. The first computes it; the others find it in the cache.

Usage: python examples/document_questions.py [HOST:PORT]
"""

import sys

from kvrelay import Client

CITIES = ["Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi", "Perth", "Quebec"]
DOCUMENT = "\n".join(f"Parcel {n} went to {CITIES[n % 7]} and weighed {n * 3 + 2} kg." for n in range(1, 41))

with Client(*sys.argv[1:]) as client:
    for question in ("Where did parcel 2 go?", "How much did parcel 10 weigh?", "Where did parcel 40 go?"):
        # The document comes first: only a prompt's beginning can be shared.
        turn = {"role": "user", "content": f"{DOCUMENT}\n\n{question}"}
        answer = client.generate([turn], max_tokens=30, temperature=0)
        print(f"> {question}\n{answer.text}")
        assert answer.usage  # only a stream's deltas come without it
        print(f"({answer.usage.cached_tokens} of {answer.usage.prompt_tokens} prompt tokens were cached)")
