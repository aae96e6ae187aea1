"""A session's items, each an entry of one stream."""

from typing import Any, Final

from agents import SessionABC, SessionSettings, TResponseInputItem
from agents.memory.session import await_session_mutation
from agents.memory.session_settings import coerce_session_settings

from chamvi_store_db import limits, values
from chamvi_store_db.asyncio import AsyncStore
from chamvi_store_db.errors import FatalError, invalid
from chamvi_store_db.integrations.trail import Trail
from chamvi_store_db.limits import Id
from chamvi_store_db.records.runs import Run
from chamvi_store_db.worker import current_job

_PREFIX: Final = "openai-agents/"


def _fence() -> Run | None:
    job = current_job()
    return None if job is None else job.run


def _encoded(items: list[TResponseInputItem]) -> list[bytes]:
    return [values.encode_bytes(item, "items") for item in limits.several(items, "items")]


def _decoded(items: list[bytes]) -> list[TResponseInputItem]:
    """As one array, which takes a fifth less time."""
    return list(values.decode(b"[%b]" % b",".join(items)))


class ChamviSession(SessionABC):
    """The history of a conversation. In a job, its writes are refused once the worker has been replaced."""

    def __init__(
        self,
        session_id: Id,
        store: AsyncStore[Any],
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(store, AsyncStore):
            raise invalid("store", "must be an async store, from chamvi_store_db.asyncio")
        self.session_id = limits.identifier(session_id, "session_id", limits.STREAM - len(_PREFIX))
        self.session_settings = coerce_session_settings(session_settings or SessionSettings())
        self.store = store
        self.stream = _PREFIX + self.session_id

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The items, oldest first. With a limit, only the latest."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        if limit is not None and limit <= 0:
            return []
        return _decoded(await self.store.streams.find_items(self.stream, limit=limit))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        if encoded := _encoded(items):
            await await_session_mutation(self.store.streams.append(self.stream, encoded, fence=_fence()))

    async def pop_item(self) -> TResponseInputItem | None:
        entry = await await_session_mutation(self.store.streams.pop(self.stream, fence=_fence()))
        return None if entry is None else values.decode(entry.data)

    async def clear_session(self) -> None:
        await await_session_mutation(self.store.streams.delete(self.stream, fence=_fence()))


class SessionDraft(SessionABC):
    """What the SDK has for a session in `run_agent`: the history of the first try, and the items since.

    The SDK's own writes depend on where a try fails, so they are gathered here until `save`.
    """

    def __init__(self, session: ChamviSession, trail: Trail, history: list[TResponseInputItem]) -> None:
        self.session_id, self.session_settings = session.session_id, session.session_settings
        self._session, self._trail, self._history = session, trail, history
        self._added: list[bytes] = []
        self._saved = 0

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        items = [*self._history, *_decoded(self._added)]
        return items if limit is None else items[max(len(items) - limit, 0) :]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        self._added += _encoded(items)

    async def pop_item(self) -> TResponseInputItem | None:
        """The SDK takes back only what it has just added."""
        return values.decode(self._added.pop()) if len(self._added) > self._saved else None

    async def clear_session(self) -> None:
        raise FatalError("a session cannot be cleared in the middle of run_agent")

    async def save(self) -> None:
        """Appends the items that no try has appended, in one fenced write."""
        streams, stream, trail = self._session.store.streams, self._session.stream, self._trail
        if trail.is_replay and not self._saved:
            self._saved = sum(entry.tag == trail.id for entry in await streams.find(stream, data=False))
        if items := self._added[self._saved :]:
            # `once` still holds after the application has removed the items that the tags count.
            once = f"{trail.id} {len(self._added)}"
            await await_session_mutation(
                streams.append(stream, items, tag=trail.id, fence=trail.job.run, once=once)
            )
            self._saved = len(self._added)
