"""Choosing the runs that `claim_next` takes, in memory. The caller holds the lock."""

import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

from chamvi_store_db import limits
from chamvi_store_db.memory.base import Data
from chamvi_store_db.memory.run_index import Entry, Lane
from chamvi_store_db.memory.run_table import MemoryRunTable
from chamvi_store_db.repositories.queue.backend import ClaimRequest
from chamvi_store_db.repositories.queue.progress import has_run_out
from chamvi_store_db.repositories.queue.transitions import STARTED
from chamvi_store_db.rows.runs import RunRow


def live_claims(data: Data, agent: str, now: datetime) -> int:
    """The claims that count against the agent's limit. Those that have run out are marked as lapsed."""
    claimed = [row for row in data.runs.running(agent) if row["claim_owner"] is not None]
    lapsed = [data.runs.put({**row, "claim_lapsed": True}) for row in claimed if has_run_out(row, now)]
    return len(claimed) - len(lapsed)


def _wanted(data: Data, agents: list[str] | None) -> dict[Lane, list[Entry]]:
    return {lane: runs for lane, runs in data.runs.lanes().items() if agents is None or lane.agent in agents}


def _come(entries: list[Entry], now: datetime) -> Iterator[Entry]:
    return takewhile(lambda entry: entry[0] <= now, entries)


def take(data: Data, table: MemoryRunTable, request: ClaimRequest) -> list[RunRow]:
    now = request.now
    for _, id in list(_come(data.runs.later(), now)):
        table.settle(data.runs.put({**data.runs.rows[id], "key_place": "behind"}))
    lanes = {
        lane: runs
        for lane, runs in _wanted(data, request.agents).items()
        if not lane.timed or runs[0][0] <= now
    }
    limited = {lane.agent for lane in lanes if lane.agent in data.limits}
    rooms = {
        agent: data.limits[agent] and data.limits[agent] - live_claims(data, agent, now) for agent in limited
    }

    def due(lane: Lane) -> Iterator[Entry]:
        for entry in _come(lanes[lane], now) if lane.timed else lanes[lane]:
            if rooms.get(lane.agent, 1) <= 0:
                return
            if (data.runs.rows[entry[-1]]["claim_expires_at"] or now) <= now:
                yield -lane.priority, *entry

    chosen: list[RunRow] = []
    for entry in heapq.merge(*map(due, lanes)):
        row = data.runs.rows[entry[-1]]
        if (room := rooms.get(row["agent"], limits.INT64)) > 0:
            rooms[row["agent"]] = room - 1
            chosen.append(row)
        if len(chosen) == request.limit:
            break
    return [data.runs.put(_started(row, request)) for row in chosen]


def _started(row: RunRow, request: ClaimRequest) -> RunRow:
    return {
        **row,
        **STARTED,
        "claim_owner": f"{request.new_owner()}{row['arrival']}",
        "claim_expires_at": request.expires_at,
        "claim_floor": request.expires_at,
        "claim_lapsed": False,
        "started_at": row["started_at"] or request.now,
        "updated_at": request.now,
        "lost_claims": row["lost_claims"] + 1 if row["status"] == "running" else 0,
        "attempts": min(row["attempts"] + 1, limits.INT32),
    }
