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
    data: NotRequired[bytes | memoryview]
    """A view is of the caller's buffer, and is not to be kept."""


def artifact_row(artifact: Artifact, data: Any) -> ArtifactRow:
    limits.instance(artifact, Artifact, "artifact")
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise invalid("data", f"must be bytes-like, not {type(data).__name__}") from None
    if view.nbytes > limits.ARTIFACT_BYTES:
        raise invalid("data", f"is larger than {limits.ARTIFACT_BYTES // 2**20} MiB")
    if type(data) is not bytes:
        data = view if (view.format, view.strides) == ("B", (1,)) else view.tobytes()
    return {
        "id": limits.identifier(artifact.id, "id", limits.ID),
        "run_id": limits.identifier(artifact.run_id, "run_id", limits.ID),
        "agent": limits.text(artifact.agent, "agent", limits.AGENT),
        "media_type": limits.text(artifact.media_type, "media_type"),
        "filename": limits.optional_text(artifact.filename, "filename"),
        "size": limits.integer(artifact.size, "size"),
        "created_at": limits.moment(artifact.created_at, "created_at"),
        "data": data,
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
