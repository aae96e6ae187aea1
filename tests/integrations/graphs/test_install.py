"""The extra is enough for the how-to page. This installs from the package index: run `pytest -m install`."""

import venv

import pytest

from tests.examples.test_docs import program
from tests.package.test_install import PIP, output, wheel  # noqa: F401
from tests.support.operators import ROOT


@pytest.mark.install
def test_the_page_runs_on_the_wheel_with_its_extra(wheel, tmp_path, empty_url, monkeypatch):  # noqa: F811
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("DATABASE_URL", empty_url)
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    output(*PIP, "--python", python, "install", f"{wheel}[langgraph]", cwd=tmp_path)
    check = "\nprint(store.runs.find_one(run_id).output)"
    assert output(python, "-c", program(ROOT / "docs/langgraph.md") + check, cwd=tmp_path) == "Refunded.\n"
