"""Extracts a typed record from each of some sentences. The schema is enforced token by token.

Usage: python examples/json_extraction.py [HOST:PORT]
"""

import sys

from pydantic import BaseModel, ConfigDict, Field

from kvrelay import Client


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=30)


SENTENCES = ["Ada is 36 and lives in London.", "Kenji, a 52-year-old baker, has never left Osaka."]

with Client(*sys.argv[1:]) as client:
    prompts = [[{"role": "user", "content": f"{text}\n\nGive the name, age and city as JSON."}] for text in SENTENCES]
    for answer in client.generate_batch(prompts, json_schema=Person.model_json_schema(), temperature=0):
        print(repr(Person.model_validate_json(answer.text)))
