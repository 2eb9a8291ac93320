"""Asks several questions about one long document. The first computes it; the others find it in the cache.

Usage: python examples/document_questions.py [HOST:PORT]
"""

import sys

from kvrelay import Client

FACTS = "The depot is in Lisbon. Its manager is called Marta. The delivery vans are green."
DOCUMENT = "\n".join([*(f"On day {day}, the depot shipped {day * 3 + 2} parcels." for day in range(1, 41)), FACTS])

with Client(*sys.argv[1:]) as client:
    for question in ("In which city is the depot?", "What is the manager called?", "What colour are the vans?"):
        # The document comes first: only a prompt's beginning can be shared.
        turn = {"role": "user", "content": f"{DOCUMENT}\n\n{question}"}
        answer = client.generate([turn], max_tokens=30, temperature=0)
        print(f"> {question}\n{answer.text}")
        assert answer.usage  # Only a stream's deltas come without it.
        print(f"({answer.usage.cached_tokens} of {answer.usage.prompt_tokens} prompt tokens were cached)")
