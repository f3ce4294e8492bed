"""The one test of what a secret value looks like: what it must catch, and what it must leave alone."""

import json
import random
import string

import pytest

from prometheus import AgentRunner, ScriptedModel, ToolCall
from support.builtin_calls import make, told, use
from support.conversations import command, play, read

KEY = "<key>"  # In a table, it stands for the test's own `value`.


def masked(*texts):
    """What the model is told when a tool returns each of these. No file holds them, so none is known."""

    def give(number: int) -> str:
        return texts[number]

    model = ScriptedModel([[ToolCall("give", {"number": number}) for number in range(len(texts))], "done"])
    return told(AgentRunner(model, [give]).run("go"))


# Each has a command that prints the value without its name.
SETTINGS = {
    ".streamlit/secrets.toml": (f'[db]\nuser = "app"\npassword = "{KEY}"\n', "tail -1 {} | cut -d'\"' -f2"),
    ".dev.vars": (f"STRIPE_KEY={KEY}\n", "cut -d= -f2 {}"),
    "token.json": (json.dumps({"refresh_token": KEY, "scopes": ["mail"]}), "cut -d'\"' -f4 {}"),
    "api/appsettings.json": (json.dumps({"Db": f"Server=db;Password={KEY};"}), "cut -d= -f3 {} | cut -d';' -f1"),
    "config/database.yml": (f"url: postgres://app:{KEY}@db.invalid/app\n", "cut -d: -f4 {} | cut -d@ -f1"),
    "alerts.ini": (f"url = https://hooks.chat.invalid/{KEY}\n", "cut -d/ -f4 {}"),
    "app.properties": (f"mail.smtp.password={KEY}\n", "cut -d= -f2 {}"),
}


@pytest.mark.parametrize("path", SETTINGS)
def test_a_settings_file_is_read_with_only_its_key_masked_and_that_is_masked_bare_too(path, value):
    text, extract = SETTINGS[path]
    make({path: text.replace(KEY, value)})

    assert play(command(extract.format(path)), read(path)) == ["exit code 0\n[secret]\n", text.replace(KEY, "[secret]")]


MARKED = {
    "ADO.NET": f"Server=db.invalid;User Id=app;Password={KEY};Encrypt=true",
    "ODBC": f"Driver={{SQL}};Uid=app;Pwd={KEY};",
    "storage": f"AccountName=shop;AccountKey={KEY};EndpointSuffix=core.invalid",
    "JDBC": f"jdbc:postgresql://db.invalid/app?user=app&password={KEY}&ssl=true",
    "libpq": f"host=db.invalid password={KEY} dbname=app",
    "a webhook's host": f"https://hooks.chat.invalid/{KEY}",
    "a webhook's path": f"post to https://chat.invalid/api/webhooks/{KEY} daily",
    "a signature": f"https://files.invalid/a.zip?sv=2024&sig={KEY}",
    "a token as the user": f"https://{KEY}@errors.invalid/7",
    "a header": f"curl -H 'Authorization: Bearer {KEY}' localhost",
    "a flag": f"deploy --api-key={KEY} --fast",
    "YAML": f"db:\n  password: {KEY}  # rotate\n",
    "camel case": f'{{"clientSecret": "{KEY}"}}',
    "JSON in JSON": json.dumps({"body": json.dumps({"access_token": KEY})}),
    "XML": f"<password>{KEY}</password>",
    "PHP": f"'api_key' => '{KEY}',",
    "a typed assignment": f'api_key: str = "{KEY}"',
    "a subscript": f'os.environ["API_KEY"] = "{KEY}"',
    "a default": f'os.getenv("API_KEY", "{KEY}")',
    "a fallback": f'process.env.API_KEY || "{KEY}"',
    "Go": f'apiKey := "{KEY}"',
    "a Dockerfile": f"ENV API_KEY {KEY}",
    "Kubernetes": f"- name: DB_PASSWORD\n  value: {KEY}",
    "netrc": f"machine a.invalid login me password {KEY}",
}


@pytest.mark.parametrize("kind", MARKED)
def test_a_marked_value_is_masked_and_the_rest_is_kept(kind, value):
    assert masked(MARKED[kind].replace(KEY, value)) == [MARKED[kind].replace(KEY, "[secret]")]


@pytest.mark.parametrize("prefix", "sk- sk-ant- sk_live_ whsec_ ghp_ github_pat_ glpat- xoxb- AIza hf_ npm_".split())
def test_a_key_with_a_known_prefix_needs_no_name(prefix, value):
    assert masked(f"row,{prefix}{value},7") == ["row,[secret],7"]


PLAIN = {
    "a row with a port and an address": "7,http://shop.invalid:8080,ann@example.invalid,paid",
    "a row with a site and an address": "7,https://shop.invalid,12:30,ann@example.invalid",
    "a row with semicolons": "7;http://shop.invalid:8080;ann@example.invalid",
    "a row with bars": "|http://shop.invalid:8080|ann@example.invalid|",
    "a row under a heading": "id,token,url\n1,keyboard,https://shop.invalid/a?b=c",
    "a look-up": 'api_key = os.environ["SHOP_API_KEY"]',
    "a call": "token = base64.b64encode(raw)\npassword = get_password_v2(user)",
    "an attribute": "self.secret_key = settings.SECRET_KEY\napiKey: process.env.OPENAI_API_KEY,",
    "a variable": "client = Client(api_key=api_key, token=oauth2_access_token)",
    "a type": "password: Optional[str] = None\nkey: Ed25519PrivateKey\ntoken: CancellationToken",
    "a reference": "DB_PASSWORD=${POSTGRES_PASSWORD}\ntoken: ${{ secrets.GITHUB_TOKEN }}",
    "a variable's name": '{"api_key_env": "SHOP_API_KEY", "secret": "AWS_SECRET_ACCESS_KEY"}',
    "plain words": 'password = "correct-horse-battery"\nAPI_KEY=your-api-key-here',
    "a sentence": '"password": "Enter your password, please!"',
    "a translation's key": 'key: "checkout.shipping.address_line2"',
    "a prefix among words": "pip install sk-learn-extra-estimators; npm_config_registry_address",
    "page tokens": '{"nextPageToken": "CiAKGjBpNDd2Nmp2Zml2", "next_token": "a1b2c3d4e5f6a7b8"}',
    "a page token in a URL": "https://api.invalid/items?pageToken=CiAKGjBpNDd2Nmp2Zml2",
    "counts": '{"max_tokens": 10000000, "total_tokens": 123456789012}',
    "hashes": "commit 9fceb02d0ae598e95dc970b74767f19372d61af8\nid: 3f2b8c1e-7a4d-4e9b-b1c6-5d8e2f0a9c47",
    "a test report": "--- PASS: TestParse/v1a2b3c4 (0.01s)",
    "an object's key": '{"Key": "exports/2024q1/a1b2c3.csv"}',
    "a page about hooks": "https://docs.invalid/webhooks/getting-started-with-events",
}


@pytest.mark.parametrize("kind", PLAIN)
def test_what_is_no_secret_is_left_alone(kind):
    assert masked(PLAIN[kind]) == [PLAIN[kind]]


NAMES = ["API_KEY", "password", "client_secret", "accessToken", "X-Auth-Token", "DB_PASS"]
FORMS = ["{}={}", "export {}='{}'", '{{"{}": "{}"}}', "  {}: {}\n", '{} = "{}"', "https://a.invalid/?{}={}&b=c"]
ALPHABETS = [string.hexdigits[:16], string.ascii_letters + string.digits, string.ascii_letters + string.digits + "-_"]
WORDS = "account admin billing change default example horse local manager please staple string test value".split()


def random_key(chance):
    return "".join(chance.choices(chance.choice(ALPHABETS), k=chance.randint(24, 64)))


def random_words(chance):
    case, joint = chance.choice(
        [(str.lower, "-"), (str.lower, "_"), (str.lower, "."), (str.upper, "_"), (str.title, "")]
    )
    return joint.join(map(case, chance.sample(WORDS, chance.randint(1, 4))))


def samples(make_value, seed):
    """Texts with a value under a marking name, and what each is without that value."""
    chance = random.Random(seed)
    cases = [(chance.choice(FORMS), chance.choice(NAMES), make_value(chance)) for _ in range(300)]
    return [form.format(name, value) for form, name, value in cases], [
        form.format(name, "[secret]") for form, name, _ in cases
    ]


def test_random_keys_under_marking_names_are_masked():
    texts, expected = samples(random_key, 1)

    assert masked(*texts) == expected


def test_plain_words_under_marking_names_are_never_masked():
    texts, _ = samples(random_words, 2)

    assert masked(*texts) == texts


def test_masking_twice_changes_nothing_more():
    chance = random.Random(3)
    pieces = [*samples(random_key, 4)[0], *samples(random_words, 5)[0], *PLAIN.values()]
    pieces += [text.replace(KEY, random_key(chance)) for text in MARKED.values()] * 10
    once = masked(*(chance.choice([" ", "\n", ", "]).join(chance.sample(pieces, 3)) for _ in range(300)))

    assert masked(*once) == once


@pytest.mark.parametrize("path", ["settings.py", "mcp_servers/a_mcp_server.py", "agents_config/A/return_type.py"])
def test_a_value_in_python_source_is_masked_in_place_and_not_learnt(path, value):
    make({path: f'API_KEY = "{value}"\n', "log": value})

    assert play(read(path), command("cat log")) == ['API_KEY = "[secret]"\n', f"exit code 0\n{value}"]


def test_a_file_that_holds_a_secret_value_is_not_covered(value):
    make({"settings.py": (source := f'API_KEY = "sk-{value}"\n'), ".dev.vars": source})

    assert use("run_command", command="cat settings.py .dev.vars | wc -c") == f"exit code 0\n{2 * len(source)}\n"
