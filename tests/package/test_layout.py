"""A path can be guessed, imports point one way, and a typed row names real columns."""

import ast
import typing
from dataclasses import fields

import pytest

from chamvi_store_db import create_memory_store, models
from chamvi_store_db.rows import (
    agent_revisions,
    artifacts,
    checkpoints,
    effects,
    idempotency,
    locks,
    runs,
    state,
    steps,
    streams,
)
from tests.support.operators import ROOT

PACKAGE = ROOT / "chamvi_store_db"
# A part may import from itself, and from the lines below its own.
LAYERS = [
    "__main__",
    "cli",
    "demo",
    "testing",
    "integrations",
    "__init__",
    "asyncio",
    "worker",
    "migrations",
    "explanations",
    "database memory",
    "repositories models engine",
    "protocols transcripts urls",
    "rows",
    "values",
    "records",
    "limits clock concurrency",
    "errors greenlets",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for root, part, *_ in (f"{path}.".split(".") for path in paths):
            if root == PACKAGE.name:
                yield part if part in DEPTH else "__init__"


def upward_imports(part, source):
    return {other for other in imported_parts(source) if other != part and DEPTH[other] <= DEPTH[part]}


def test_imports_point_one_way():
    upward = {
        str(path.relative_to(PACKAGE)): found
        for path in PACKAGE.rglob("*.py")
        if (found := upward_imports(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text()))
    }
    assert upward == {}


def test_an_import_that_points_up_or_sideways_is_noticed():
    source = "import chamvi_store_db.cli.output\ndef f():\n    from chamvi_store_db import Run, memory, rows"
    assert upward_imports("database", source) == {"cli", "__init__", "memory"}


@pytest.mark.parametrize("layer", ["repositories", "database", "memory", "asyncio", "testing/contract"])
def test_each_layer_has_a_module_named_after_each_repository(layer):
    store = create_memory_store()
    parts = {field.name: getattr(store, field.name) for field in fields(store)}
    names = {name for name, part in parts.items() if type(part).__name__.startswith("Memory")}
    assert len(names) >= 12
    assert names <= {path.stem for path in (PACKAGE / layer).iterdir()}
    assert all(type(parts[name]).__module__ == f"chamvi_store_db.memory.{name}" for name in names)


@pytest.mark.parametrize(
    ("row", "model"),
    [
        (runs.RunRow, models.RunModel),
        (steps.StepRow, models.StepModel),
        (checkpoints.CheckpointRow, models.CheckpointModel),
        (idempotency.KeyRow, models.IdempotencyKeyModel),
        (locks.LockRow, models.LockModel),
        (effects.EffectRow, models.EffectModel),
        (state.DocumentRow, models.DocumentModel),
        (artifacts.ArtifactRow, models.ArtifactModel),
        (streams.StreamRow, models.StreamModel),
        (agent_revisions.RevisionRow, models.AgentRevisionModel),
    ],
)
def test_a_typed_row_names_columns_of_its_table(row, model):
    assert typing.get_type_hints(row).keys() <= set(model.__table__.c.keys())
