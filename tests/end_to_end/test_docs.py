"""The manual: its code and commands run, its links hold, and its generated parts are current."""

import re
import shlex

import pytest

from docs import generate
from tests.support import ROOT, succeed

PAGES = {each: each.read_text("utf-8") for each in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
COMMANDS = sorted(
    {x for text in PAGES.values() for x in re.findall(r"(?<=\n)tracer .* examples.*", text)}
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if "```python" in PAGES[x]), ids=lambda page: page.name
)
def test_pages_print_what_they_show(page, tmp_path):
    """A page's Python blocks, saved as example.py, print its text blocks."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", PAGES[page], re.DOTALL)
    script = tmp_path / "example.py"
    script.write_text("".join(code for kind, code in blocks if kind == "python"))
    assert succeed(script, cwd=tmp_path) == "".join(text for kind, text in blocks if kind == "text")


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    words = shlex.split(command, comments=True)
    expected = {"run": "ms a step", "plan": "gather at plain_jax.py", "export": "sparse_update"}
    assert expected[words[1]] in succeed("-m", *words, cwd=tmp_path)


def test_links():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", text):
            linked = page.parent / file if file else page
            assert linked.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
            assert anchor in ["", *anchors], (page, anchor)


def test_make_docs_would_change_nothing():
    for path, contents in generate.pages().items():
        assert path.read_text("utf-8") == contents
