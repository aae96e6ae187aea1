"""The docs' code runs, and their links lead somewhere."""

import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

from tests.support.operators import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL
)


def program(page):
    """The page's Python blocks, each on its own lines, so that a traceback points into the page."""
    text, source = page.read_text(), ""
    for block in FENCED.finditer(text):
        if block["language"] == "python":
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n"))
            source += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return source


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def run(page, folder):
    """In a process of its own, as a reader would, so that no page leans on another's imports."""
    runner = "import sys; exec(compile(sys.stdin.read(), sys.argv[1], 'exec'))"
    command = [sys.executable, "-c", runner, page]
    return subprocess.run(
        command, input=program(page), cwd=folder, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, empty_url, monkeypatch, tmp_path):
    monkeypatch.setenv("DATABASE_URL", empty_url)
    done = run(page, tmp_path)
    assert done.returncode == 0, done.stderr


def test_relative_links_lead_to_a_file_and_a_heading():
    pages = sorted({*PAGES, *ROOT.glob("*.md")})
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


def test_a_failing_block_and_a_broken_link_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](#a-title) [b](#absent) [c](absent.md) [d](https://example.org)\n"
        "```python\nx = 1\n```\n```py\nnot run\n```\n- item\n  ```python\n  assert x == 2\n  ```\n"
    )
    assert list(broken_links(page)) == ["#absent", "absent.md"]
    assert re.search(r'page.md", line 11.*AssertionError', run(page, tmp_path).stderr, re.DOTALL)


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.*")), ids=lambda path: path.name)
def test_an_example_is_loaded_by_a_test(example):
    tests = "".join(path.read_text() for path in ROOT.glob("tests/examples/test_example_*.py"))
    assert f'ROOT / "{example.relative_to(ROOT)}"' in tests
