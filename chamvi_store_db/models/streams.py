"""The tables of streams."""

from datetime import datetime

from sqlalchemy import (
    BigInteger,
    ForeignKey,
    Index,
)
from sqlalchemy.orm import Mapped, mapped_column

from chamvi_store_db.models.base import (
    LISTED_ID,
    Base,
    Id,
    Name,
    StreamId,
    where_set,
)


class StreamModel(Base):
    """Whoever changes a stream locks this row first."""

    __tablename__ = "chamvi_streams"

    id: Mapped[StreamId] = mapped_column(primary_key=True)
    run_id: Mapped[Id | None]
    """The run that it is deleted with."""
    writer_id: Mapped[Id | None]
    """The last run that changed it behind a fence."""
    written_at: Mapped[datetime]
    writes: Mapped[int] = mapped_column(BigInteger)
    """How often it has been changed. `append` makes its keys from this."""

    __table_args__ = (
        where_set("streams", "run_id"),
        Index(None, "written_at", "id", **LISTED_ID),
    )


class StreamEntryModel(Base):
    __tablename__ = "chamvi_stream_entries"

    stream_id: Mapped[StreamId] = mapped_column(
        ForeignKey("chamvi_streams.id", ondelete="CASCADE"), primary_key=True
    )
    key: Mapped[Name] = mapped_column(primary_key=True)
    tag: Mapped[str]
    data: Mapped[bytes]


class StreamReceiptModel(Base):
    """A change that a run has made with `once`, and the entry that it popped, if any."""

    __tablename__ = "chamvi_stream_receipts"

    run_id: Mapped[Id] = mapped_column(ForeignKey("chamvi_runs.id", ondelete="CASCADE"), primary_key=True)
    digest: Mapped[bytes] = mapped_column(primary_key=True)
    """The SHA-256 of the stream's id, a NUL and the name."""
    key: Mapped[Name | None]
    tag: Mapped[str | None]
    data: Mapped[bytes | None]
