"""The database tests on the oldest and newest versions that the project supports: `make matrix`.

PostgreSQL 14 and 18 come from CHAMVI_PG14_BIN and CHAMVI_PG18_BIN, or else from conda-forge by micromamba.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
HOME = ROOT / ".venv-matrix"
TOOLS = ["anyio", "pytest", "pytest-postgresql", "pytest-xdist"]
TOPICS = "batches contract greenlets migrations pgbouncer plans races round_trips wakeups"
# These runs of the contract suite send the same statements as the others, or none.
REPEATS = ["TestMemory", "TestAsyncMemory", "TestTenantSchema", "TestUsing"]
# Name: whether the dependencies are at their floors, SQLAlchemy's version, PostgreSQL's, and further tests.
CELLS = {
    "lowest": (True, None, None, "cli_failures connections* leaks migrations_alembic transactions"),
    "lowest-2.1": (True, "2.1.0", None, "connections"),
    "postgres-14": (False, "2.0.*", 14, "adopt format_1* queue_*"),
    "postgres-18": (False, None, 18, "adopt format_1* queue_*"),
}
_VERSIONS = """
from importlib.metadata import version
from chamvi_store_db.testing.postgres import Postgres
print(f"SQLAlchemy {version('sqlalchemy')}, psycopg {version('psycopg')},", Postgres().run("postgres", "-V"))
"""


def requirements(lowest, sqlalchemy):
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        wanted = Requirement(line)
        (floor,) = (clause.version for clause in wanted.specifier if clause.operator == ">=")
        if pin := (wanted.name == "sqlalchemy" and sqlalchemy) or (lowest and floor):
            wanted.specifier &= f"=={pin}"
        yield str(wanted)


def server_programs(major):
    variable, prefix = f"CHAMVI_PG{major}_BIN", HOME / f"server-{major}"
    if folder := os.environ.get(variable):
        return folder
    if not (prefix / "bin" / "initdb").exists():
        if not shutil.which("micromamba"):
            sys.exit(f"set {variable} to the bin folder of PostgreSQL {major}, or install micromamba")
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "-p", prefix, f"postgresql={major}"], check=True)
    return str(prefix / "bin")


def run(name, pytest_arguments):
    """Whether the cell's tests pass, and the versions that it ran on."""
    lowest, sqlalchemy, major, further = CELLS[name]
    python = HOME / name / "bin" / "python"
    env = os.environ | ({"CHAMVI_PG_BIN": server_programs(major)} if major else {})
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", HOME / name], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade"]
    subprocess.run([*install, "--editable", ROOT, *requirements(lowest, sqlalchemy), *TOOLS], check=True)
    versions = subprocess.check_output([python, "-c", _VERSIONS], env=env, text=True).strip()
    print(f"{name}: {versions}", flush=True)
    topics = f"{TOPICS} {further}".split()
    files = sorted(file for topic in topics for file in ROOT.glob(f"tests/*/test_{topic}.py"))
    files = [file for file in files if file.parent.name != "citus"]  # those need a cluster
    pytest = [python, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", *pytest_arguments]
    pytest += [f"--deselect=tests/store/test_contract.py::{name}" for name in REPEATS]
    return subprocess.run([*pytest, *files], cwd=ROOT, env=env).returncode == 0, versions


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--only", action="append", choices=CELLS, help="run this cell")
    parser.add_argument("--ci", action="append_const", const="lowest", dest="only", help="--only lowest")
    options, pytest_arguments = parser.parse_known_args()
    results = {name: run(name, pytest_arguments) for name in options.only or CELLS}
    for name, (passed, versions) in results.items():
        print(f"{'passed' if passed else 'FAILED'}  {name:12} {versions}")
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
