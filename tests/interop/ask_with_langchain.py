"""Asks served agents with LangChain's ChatOpenAI, and prints what it got. Takes the base URL and the token."""

import json
import sys

from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Place(BaseModel):
    city: str
    people: int | None = None


def search_chats(query: str) -> str:
    """Search earlier chats."""
    return query


worker = ChatOpenAI(
    model="Worker", base_url=sys.argv[1], api_key=sys.argv[2], temperature=0.3, max_tokens=200, stream_usage=True
)
chunks = list(worker.stream("Tell.", stop=["END"]))
structured = worker.with_structured_output(Place)
seen = {
    "pieces": [each.content for each in chunks if each.content],
    "usage": sum(chunks[1:], chunks[0]).usage_metadata,
    "with_tools": worker.bind_tools([search_chats]).invoke("Hello").content,
    "structured": structured.invoke("Where?").model_dump(),
    "structured_stream": list(structured.stream("Where?"))[-1].model_dump(),
    "json_mode": worker.with_structured_output(Place, method="json_mode").invoke("Where?").model_dump(),
}
print(json.dumps(seen))
