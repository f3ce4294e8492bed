"""Journals that released versions wrote."""

from support import DEAD_URL, REPO


def journal_v1():
    """The SQL that builds a journal in format 1. Its runs get a base URL whose port the tests hold."""
    script = (REPO / "tests/data/journal_v1.sql").read_text()
    return script.replace("http://127.0.0.1:9/v1", DEAD_URL)


def journal_v1_with_subagents():
    """The SQL that builds a journal in format 1 whose one run, d4, has sub-agents and calls that failed."""
    return (REPO / "tests/data/journal_v1_subagents.sql").read_text()
