"""A schema's `pattern` means what it does in JSON Schema, which takes JavaScript's dialect."""

import json

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel


def accepts(pattern, text):
    schema = {"type": "object", "properties": {"text": {"type": "string", "pattern": pattern}}}
    model = ScriptedModel([json.dumps({"text": text})])
    return AgentRunner(model, output_type=schema, max_turns=1).run("go").stop_reason == "completed"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pattern, good, bad",
    [
        (r"^(yes$|no$)", "no", "no\n"),
        (r"^a(?=$)", "a", "a\n"),
        (r"^\$[$.]$", "$.", "$x"),
        (r"^a\\$", "a\\", "a\\\n"),
        (r"b", "abc", "ac"),
        (r"^\d+$", "42", "\u0664\u0662"),
        (r"^\w+$", "a_1", "é"),
        (r"\bfire", "éfire", "afire"),
        (r"^a.b$", "aéb", "a\rb"),
        (r"^a.b$", "a\x85b", "a\u2028b"),
        (r"^\s$", "\ufeff", "\x1c"),
        (r"^\S$", "é", "\xa0"),
        (r"^[^\s]$", "a", "\u3000"),
        (r"^[\S]$", "a", "\xa0"),
        (r"^[\s\S]$", "\xa0", "ab"),
        (r"^[^]$", "\n", ""),
        (r"^[\w-]+$", "a-b", "a b"),
        (r"^[\w-.]+$", "a-b.c", "a b"),
        (r"^[[\]]+$", "[]", "a"),
        (r"^(?<year>\d{4})$", "2024", "24"),
        (r"^(?<mark>['*])a\k<mark>$", "*a*", "*a'"),
        (r"(?<!a)b", "cb", "ab"),
        (r"^\u00e9$", "é", "e"),
    ],
)
def test_a_pattern_is_read_as_javascript_reads_it(pattern, good, bad):
    assert accepts(pattern, good)
    assert not accepts(pattern, bad)


def test_a_pattern_that_is_no_pattern_is_refused_at_once():
    with pytest.raises(ConfigError, match="pattern"):
        accepts("(", "")
