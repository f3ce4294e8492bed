"""What every client is given: the server's address, ten tools and a turn limit."""

import os

BASE_URL = os.environ["OPENAI_BASE_URL"]
API_KEY = os.environ["OPENAI_API_KEY"]
MAX_TURNS = 200
PAGE = "The titan hid the fire in a stalk of fennel, and carried it down.\n" * 32
RESULT_SIZE = 2048
CALLS = []


def make_tool(name):
    def lookup(query: str, limit: int = 10) -> str:
        """Look a subject up in the archive.

        Args:
            query: What to look for.
            limit: The most entries to give.
        """
        CALLS.append(name)
        return f"tool-result of {name} for {query}, up to {limit}:\n{PAGE}"[:RESULT_SIZE]

    lookup.__name__ = lookup.__qualname__ = name
    return lookup


TOOLS = [make_tool(f"lookup_{n}") for n in range(10)]
