"""The docs' code runs, and their links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from datetime import timedelta
from urllib.parse import unquote

import pytest

from chamvi_store_db import create_database_store
from tests.support.operators import ROOT, engine_for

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


def test_the_service_page_shows_the_whole_example():
    def lines(source):
        return [line for line in source.splitlines() if line]

    _docstring, *example = lines((ROOT / "docs/examples/fastapi_service.py").read_text())
    assert lines(program(ROOT / "docs/service.md")) == example


def test_the_commands_of_the_start_page_print_what_it_shows(database_url, tmp_path):
    page = ROOT / "docs/start.md"
    (tmp_path / "app.py").write_text(program(page))
    command = [sys.executable, "-m", "chamvi_store_db"]
    env = os.environ | {"DATABASE_URL": database_url, "PYTHONPATH": str(ROOT)}
    store = create_database_store(engine_for(database_url))
    printed = []
    for block in (block["code"] for block in FENCED.finditer(page.read_text()) if block[2] == "console"):
        worker = subprocess.Popen(
            [*command, "worker", "app:worker"], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        )
        try:
            for line, shown in re.findall(r"\$ (.*)\n((?:[^$].*\n)*)", block):
                script = f'chamvi-store() {{ {shlex.join(command)} "$@"; }}; {line}'
                done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True)
                assert done.returncode == 0, done.stderr
                output = done.stdout.decode().splitlines()
                assert all(each.split() in map(str.split, output) for each in shown.splitlines()), output
                env["RUN"] = store.runs.find().data[0].id
                store.queue.wait(env["RUN"], until="waiting", timeout=timedelta(minutes=2))
        finally:
            worker.kill()
        printed += worker.communicate()[0].splitlines()
    assert printed == ["looking up order 7"]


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
