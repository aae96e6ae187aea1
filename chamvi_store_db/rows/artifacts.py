"""Artifacts as rows."""

from datetime import datetime
from typing import Any, NotRequired, TypedDict

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.records.runs import (
    Artifact,
)
from chamvi_store_db.rows.times import utc


class ArtifactRow(TypedDict):
    id: str
    run_id: str
    agent: str
    media_type: str
    filename: str | None
    size: int
    created_at: datetime
    data: NotRequired[bytes]


def artifact_row(artifact: Artifact, data: Any) -> ArtifactRow:
    limits.instance(artifact, Artifact, "artifact")
    try:
        size = memoryview(data).nbytes
    except (TypeError, ValueError):
        raise invalid("data", f"must be bytes-like, not {type(data).__name__}") from None
    if size > limits.ARTIFACT_BYTES:
        raise invalid("data", f"is larger than {limits.ARTIFACT_BYTES // 2**20} MiB")
    return {
        "id": limits.identifier(artifact.id, "id", limits.ID),
        "run_id": limits.identifier(artifact.run_id, "run_id", limits.ID),
        "agent": limits.text(artifact.agent, "agent", limits.AGENT),
        "media_type": limits.text(artifact.media_type, "media_type"),
        "filename": limits.optional_text(artifact.filename, "filename"),
        "size": limits.integer(artifact.size, "size"),
        "created_at": limits.moment(artifact.created_at, "created_at"),
        "data": data if type(data) is bytes else memoryview(data).tobytes(),
    }


def to_artifact(row: ArtifactRow) -> Artifact:
    return Artifact(
        id=row["id"],
        run_id=row["run_id"],
        agent=row["agent"],
        media_type=row["media_type"],
        filename=row["filename"],
        size=row["size"],
        created_at=utc(row["created_at"]),
    )
