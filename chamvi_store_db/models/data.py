"""The tables of keys, locks, effects, state, artifacts and agent revisions."""

from datetime import datetime

from sqlalchemy import (
    Index,
    String,
)
from sqlalchemy.orm import Mapped, mapped_column

from chamvi_store_db import limits
from chamvi_store_db.models.base import (
    GIN,
    Agent,
    Base,
    Id,
    Json,
    Key,
    Name,
    where_set,
)


class IdempotencyKeyModel(Base):
    __tablename__ = "chamvi_idempotency_keys"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    """The SHA-256 of the scope, a NUL and the key, which together can outgrow a btree entry."""
    scope: Mapped[str] = mapped_column(String(limits.SCOPE, collation="C"))
    key: Mapped[Key]
    run_id: Mapped[Id] = mapped_column(index=True)
    expires_at: Mapped[datetime] = mapped_column(index=True)


class LockModel(Base):
    __tablename__ = "chamvi_locks"

    key: Mapped[Key] = mapped_column(primary_key=True)
    owner: Mapped[Name]
    expires_at: Mapped[datetime] = mapped_column(index=True)


class EffectModel(Base):
    __tablename__ = "chamvi_effects"

    key: Mapped[Key] = mapped_column(primary_key=True)
    result: Mapped[Json]
    run_id: Mapped[Id | None]

    __table_args__ = (where_set("effects", "run_id"),)


class StateModel(Base):
    __tablename__ = "chamvi_kv"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    key: Mapped[Key] = mapped_column(primary_key=True)
    value: Mapped[Json]


class DocumentModel(Base):
    __tablename__ = "chamvi_docs"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    collection: Mapped[Name] = mapped_column(primary_key=True)
    id: Mapped[Name] = mapped_column(primary_key=True)
    doc: Mapped[Json]
    fields: Mapped[list[bytes]]
    """A digest of each top-level field with its value: what `where` compares."""
    field_names: Mapped[list[bytes] | None]
    """A digest of each top-level field's name. NULL when the document is not an object."""

    __table_args__ = (Index(None, "fields", **GIN),)


class ArtifactModel(Base):
    __tablename__ = "chamvi_artifacts"

    id: Mapped[Id] = mapped_column(primary_key=True)
    run_id: Mapped[Id] = mapped_column(index=True)
    agent: Mapped[Agent]
    media_type: Mapped[str]
    filename: Mapped[str | None]
    size: Mapped[int]
    data: Mapped[bytes] = mapped_column(deferred=True)
    created_at: Mapped[datetime]


class AgentRevisionModel(Base):
    __tablename__ = "chamvi_agent_revisions"

    agent: Mapped[Agent] = mapped_column(primary_key=True)
    hash: Mapped[Id]
    changed_at: Mapped[datetime]
