"""A provider whose models go out of order, and the errors that real ones then give."""

import collections
import json

from support import Raw
from support.served_project import Project

PROBE = "Reply with OK."
SOON = {"Retry-After-Ms": "1"}  # It spares the tests the usual wait between tries.
SECOND_OPINION = '''
from prometheus import AgentRunner, ModelError, OpenAIModel, tool


@tool
def second_opinion() -> str:
    """Ask a model that may be away."""
    try:
        return AgentRunner(OpenAIModel("away", max_retries=0)).run("Well?").output
    except ModelError:
        return "no opinion"
'''


def error(status, message="Not now.", headers=SOON, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers)


def prompt_of(request):
    return next(each["content"] for each in reversed(request["messages"]) if each["role"] == "user")


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


class TroubledProject(Project):
    """While `troubles[model]` is set, every request for that model gets it as its reply."""

    def __init__(self, path):
        self.troubles = {}
        super().__init__(path)

    def troubled_agent(self, name, trouble, **config):
        """An agent with a model of its own, which has the same name."""
        self.troubles[name] = trouble
        return self.agent(name, model=name, **config)

    def reply(self, request):
        trouble = self.troubles.get(request["model"])
        return (trouble(request) if callable(trouble) else trouble) or super().reply(request)

    def sent(self):
        """How many requests each prompt has had."""
        return collections.Counter(map(prompt_of, list(self.model.requests)))
