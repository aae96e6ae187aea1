"""The package as others get it. These install from the package index: run them with `pytest -m install`."""

import json
import subprocess
import sys
import venv
import zipfile

import pytest

from chamvi_store_db.migrations import runner
from tests.support.operators import ROOT

pytestmark = pytest.mark.install
PIP = [sys.executable, "-m", "pip", "--quiet"]


def output(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(*PIP, "wheel", "--no-deps", ROOT, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_migrations_and_py_typed_and_nothing_from_outside(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "chamvi_store_db/py.typed" in names
    assert sum("/migrations/versions/" in name for name in names) == len(runner.history())
    assert all(name.startswith("chamvi_store_db") for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_migrates_and_runs_the_demo(request, source, tmp_path, empty_url):
    venv.create(tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    package = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    output(*PIP, "--python", programs / "python", "install", package, cwd=tmp_path)
    migrated = output(programs / "chamvi-store", "migrate", "--url", empty_url, "--json", cwd=tmp_path)
    assert json.loads(migrated) == {"applied": list(runner.history())}
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = chamvi_store_db:migrations\n")
    alembic = [programs / "alembic", "-x", f"url={empty_url}", "-x", "schema=other"]
    output(*alembic, "upgrade", "head", cwd=tmp_path)
    assert output(*alembic, "current", cwd=tmp_path) == f"{runner.history()[-1]} (head)\n"
    assert "completed" in output(programs / "chamvi-store", "demo", cwd=tmp_path)
