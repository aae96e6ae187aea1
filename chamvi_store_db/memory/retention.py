"""`retention` in memory."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from chamvi_store_db.memory.base import Data, MemoryRepository, locked
from chamvi_store_db.memory.conversations.locked_chat import MemoryChatTable
from chamvi_store_db.records.runs import TERMINAL, UNFINISHED
from chamvi_store_db.repositories.retention import Retention
from chamvi_store_db.rows.effects import EffectRow
from chamvi_store_db.rows.idempotency import KeyRow


def _drop_linked(table: dict[Any, EffectRow] | dict[Any, KeyRow], ids: set[str]) -> None:
    for key in [key for key, row in table.items() if row["run_id"] in ids]:
        del table[key]


class MemoryRetention(MemoryRepository, Retention):
    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._chats = MemoryChatTable(data)

    def _purge(self, before: datetime, agent: str | None, dry_run: bool) -> Iterator[list[str]]:
        yield self._purge_all(before, agent, dry_run)

    @locked
    def _purge_all(self, before: datetime, agent: str | None, dry_run: bool) -> list[str]:
        data, now = self._data, self._now()
        ids = {
            row["id"]
            for row in data.runs.rows.values()
            if row["status"] in TERMINAL
            and (row["finished_at"] or row["updated_at"]) < before
            and agent in (None, row["agent"])
        }
        ids -= {key["run_id"] for key in data.keys.values() if now < key["expires_at"]}
        ids -= {chat.row["active_run_id"] for chat in data.chats.values()}
        ids -= set(self._needed_by_unfinished_runs())
        if not dry_run:
            self._remove(ids)
        return list(ids)

    @locked
    def _purge_streams(self, before: datetime, dry_run: bool) -> int:
        streams, runs = self._data.streams, self._data.runs.rows
        ids = [
            id
            for id, stream in streams.items()
            if stream.written_at < before
            and not any(
                run and run["status"] in UNFINISHED
                for run in map(runs.get, (stream.run_id, stream.writer_id))
            )
        ]
        for id in () if dry_run else ids:
            del streams[id]
        return len(ids)

    def _needed_by_unfinished_runs(self) -> Iterator[str | None]:
        data = self._data
        unfinished = {row["id"]: row for row in data.runs.rows.values() if row["status"] in UNFINISHED}
        yield from (
            row["id"] for row in data.runs.rows.values() if row["is_child"] and row["parent_id"] in unfinished
        )
        for id, row in unfinished.items():
            yield row["parent_id"]
            yield from data.awaited_ids.get(id, ())
            artifacts = map(
                data.artifacts.get, (*(row["attachment_ids"] or ()), *(row["wait_artifact_ids"] or ()))
            )
            yield from (artifact["run_id"] for artifact in artifacts if artifact)

    def _lock_run(self, id: str | None) -> dict[str, str]:
        row = self._data.runs.rows.get(id)
        return {row["id"]: row["status"]} if row else {}

    def _lock_bound_runs(self, scope_id: str) -> dict[str, str]:
        runs = self._data.runs
        bound = [row["id"] for row in runs.rows.values() if row["conversation_scope_id"] == scope_id]
        return {id: runs.rows[id]["status"] for id in runs.descendants(bound)}

    def _turns(self, ids: list[str]) -> list[tuple[str, str]]:
        wanted, chats = set(ids), (chat.row for chat in self._data.chats.values())
        return sorted(
            (chat["active_run_id"], chat["id"]) for chat in chats if chat["active_run_id"] in wanted
        )

    def _delete(self, ids: list[str]) -> None:
        self._remove(set(ids))
        _drop_linked(self._data.keys, set(ids))

    def _remove(self, ids: set[str]) -> None:
        data = self._data
        _drop_linked(data.effects, ids)
        for id in [id for id, stream in data.streams.items() if stream.run_id in ids]:
            del data.streams[id]
        for receipt in [receipt for receipt in data.stream_receipts if receipt[0] in ids]:
            del data.stream_receipts[receipt]
        for id in ids:
            data.runs.remove(id)
            data.steps.pop(id, None)
            data.step_keys.pop(id, None)
            data.awaited_ids.pop(id, None)
            data.checkpoints.pop(id, None)
            for artifact_id in data.artifact_ids.pop(id, ()):
                del data.artifacts[artifact_id]
