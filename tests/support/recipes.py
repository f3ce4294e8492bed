"""The code of the manual's recipes, as it stands."""

import re
from types import SimpleNamespace

from support import REPO

PAGE = (REPO / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (.+?)\n.*?^```python\n(.*?)^```$", PAGE, re.DOTALL | re.MULTILINE))


def recipe(title):
    """Run the recipe under this heading, and return the names that it defines."""
    names = {"__name__": "recipe"}
    exec(compile(RECIPES[title], title, "exec"), names)
    return SimpleNamespace(**names)
