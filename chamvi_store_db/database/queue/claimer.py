"""Making a claim on PostgreSQL: which statements it takes, and in what order."""

from datetime import datetime
from operator import attrgetter
from typing import Any, Final

from chamvi_store_db.database.execution.batches import Call, still_wanted
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.queue import claim
from chamvi_store_db.database.queue.shortcut import Shortcut
from chamvi_store_db.database.runs import key_lines
from chamvi_store_db.database.runs.results import completed
from chamvi_store_db.database.runs.table import new_token
from chamvi_store_db.database.wakeups import DatabaseWakeups
from chamvi_store_db.repositories.queue.backend import ClaimRequest, Outlook
from chamvi_store_db.rows.runs import RunRow
from chamvi_store_db.rows.times import utc

_MOST_RUNS: Final = 200
"""In one statement, whose result then fits in the sockets' buffers. See `runs/results.py`."""
_MOST_ADMITTED: Final = 500


class Claimer:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._wakeups = executor.kept(DatabaseWakeups)
        self._shortcut = executor.kept(Shortcut)

    def take(self, request: ClaimRequest) -> list[RunRow]:
        if request.limit > 1:
            return self._take(request)
        what = request.worker, request.expires_at - request.now, tuple(request.agents or ())
        call = Call({"request": request}, ())
        return self._executor.run_grouped(what, call, lambda: self._take(request), self._take_one_each)

    def _take_one_each(self, calls: list[Call]) -> None:
        """A claim's owner names its run, so one claim, at the latest of their times, serves them all."""
        if wanted := still_wanted(calls):
            latest = max((call.params["request"] for call in wanted), key=attrgetter("now"))
            rows = self._take(latest._replace(limit=len(wanted)))
            for index, call in enumerate(wanted):
                call.rows = rows[index : index + 1]

    def _take(self, request: ClaimRequest) -> list[RunRow]:
        taken: list[RunRow] = []
        while (wanted := min(request.limit - len(taken), _MOST_RUNS)) > 0:
            taken += (rows := self._take_some(request._replace(limit=wanted)))
            if len(rows) < wanted:
                break
        return taken

    def outlook(self, agents: list[str] | None, now: datetime) -> Outlook:
        if self._shortcut.is_needed:  # this look would wade through what the claim avoids
            return Outlook(False, None)
        statement = claim.outlook("all" if agents is None else "of agents")
        ((overdue, next_due),) = self._executor.run(statement, {"agents": agents, "now": now})
        return Outlook(bool(overdue), utc(next_due))

    def _take_some(self, request: ClaimRequest) -> list[RunRow]:
        shortcut, agents, rows = self._shortcut, request.agents, []
        if lanes := shortcut.lanes(agents):
            rows = self._claim(request, "remembered", lanes)
        if not rows and not (lanes and shortcut.knows_all(agents, self._wakeups.news_at)):
            rows = self._claim(request, "all" if agents is None else "of agents", {})
        rows.sort(key=lambda row: (-row["priority"], row["due_at"], row["arrival"]))
        if self._executor is self._executor.root:  # a rollback would put the runs back behind the shortcut
            shortcut.advance(agents, rows)
        return completed(self._executor, rows, {})

    def _claim(self, request: ClaimRequest, lanes: claim.Lanes, more: Params) -> list[Any]:
        params = {
            "claim_owner": request.new_owner(),
            "claim_expires_at": request.expires_at,
            "now": request.now,
            "agents": request.agents,
            "limit": request.limit,
            **more,
        }
        shape = claim.Shape(lanes, limited=self._wakeups.saw_limits, admitted=False)
        while True:
            params["token"] = new_token()
            rows = self._run(shape, request.agents, params)
            met_limit, met_later = rows[0]["met_limit"], rows[0]["met_later"]
            self._wakeups.saw_limits = met_limit
            if not met_later and (shape.limited or not met_limit):
                return [row for row in rows if row["id"] is not None]
            if met_later:
                params["passed_over"] = self._admit(request.now)
            shape = claim.Shape(lanes, shape.limited or met_limit, shape.admitted or met_later)

    def _run(self, shape: claim.Shape, agents: list[str] | None, params: Params) -> list[Any]:
        main = claim.claim(shape)
        calls = [
            (each, params) for each in ([claim.lock_limits(shape.lanes), main] if shape.limited else [main])
        ]
        if shape.lanes == "remembered":
            return main.named(self._executor.run_together(*calls)[-1])
        return main.named(self._shortcut.full_scan(self._executor, agents, calls))

    def _admit(self, now: datetime) -> list[str]:
        """Lets the runs for later whose time has come join their lines. Gives the keys that were locked."""
        passed_over: list[str] = []
        come: dict[str, str]
        while come := dict(
            self._executor.run(
                claim.COME_DUE, {"now": now, "passed_over": passed_over, "limit": _MOST_ADMITTED}
            )
        ):
            params = {"ids": list(come), "now": now, "token": new_token()}
            statements = (
                key_lines.try_lock("the runs'", False),
                key_lines.ADMIT,
                key_lines.settle("the runs'"),
            )
            _, admitted, _ = self._executor.run_together(*((each, params) for each in statements))
            passed_over += {come[id] for id in come.keys() - {id for (id,) in admitted}}
            if len(come) < _MOST_ADMITTED:
                break
        return passed_over
