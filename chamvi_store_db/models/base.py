"""What the models share: their base class, column types and kinds of index."""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Identity,
    Index,
    LargeBinary,
    MetaData,
    String,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import DeclarativeBase, mapped_column

from chamvi_store_db import limits

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# Identifiers compare and sort by code point, whatever the database's locale.
Agent = Annotated[str, mapped_column(String(limits.AGENT, collation="C"))]
Id = Annotated[str, mapped_column(String(limits.ID, collation="C"))]
Name = Annotated[str, mapped_column(String(limits.NAME, collation="C"))]
Key = Annotated[str, mapped_column(String(limits.KEY, collation="C"))]
StreamId = Annotated[str, mapped_column(String(limits.STREAM, collation="C"))]
ScopeId = Annotated[str, mapped_column(String(64, collation="C"))]
Label = Annotated[str, mapped_column(Text(collation="C"))]
Serial = Annotated[int, mapped_column(BigInteger, Identity(), primary_key=True)]
# `json` keeps key order, NUL and the spelling of numbers, which `jsonb` loses.
Json = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=False)]
OptionalJson = Annotated[Any, mapped_column(JSON(none_as_null=True), nullable=True)]


# It sorts as "C" does, but cannot serve `id = ...`. On an empty table, the planner would as soon walk a whole
# index that ends with the id as use the primary key, and would keep that plan.
LISTED_ID: dict[str, Any] = {"postgresql_ops": {"id": 'COLLATE "POSIX"'}}


def partial_index(name: str, *columns: Any, where: str, **options: Any) -> Index:
    return Index(f"ix_chamvi_{name}", *columns, postgresql_where=text(where), **options)


GIN: dict[str, Any] = {"postgresql_using": "gin", "postgresql_with": {"fastupdate": "off"}}


def where_set(table: str, column: str) -> Index:
    return partial_index(f"{table}_{column}", column, where=f"{column} IS NOT NULL")


class Base(DeclarativeBase):
    metadata = metadata
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        bytes: LargeBinary,
        datetime: DateTime(timezone=True),
        list[str]: ARRAY(Text),
        list[bytes]: ARRAY(LargeBinary),
    }
