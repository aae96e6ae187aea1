"""The stores of a worker, and how several of them share its room."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import datetime
from typing import Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.repositories.lookout import Lookout
from chamvi_store_db.worker.runtime import Work
from chamvi_store_db.worker.schedule import Chores
from chamvi_store_db.worker.settings import Settings
from chamvi_store_db.worker.suspects import Suspects

Spawn = Callable[[Work[None], Signal], None]

_SLOW: Final = 0.25
"""The seconds for which one store's claim may hold up the next."""


class Tenant:
    """What a shift keeps for one store."""

    def __init__(self, settings: Settings, chores: Chores) -> None:
        self.settings = settings
        self.store = settings.store
        self.chores = chores
        self.suspects = Suspects(settings)
        self.held = 0
        """How many of the runs in hand are this store's."""
        self.last_claimed = 0
        self.has_backlog = False
        """Whether its last claim got all that it asked for."""
        self.renewed_at: datetime | None = None
        """By the store's clock, a time at which every lease of its runs in hand was whole."""
        self.is_renewing = False

    def may_have_lapsed(self) -> bool:
        """After an outage or a stall, a claim would take this worker's own runs from it."""
        if not self.held or self.renewed_at is None:
            return False
        return bool(self.store.clock.now() - self.renewed_at > self.settings.lease * 0.8)


async def for_each(tenants: Iterable[Tenant], work: Callable[[Tenant], Awaitable[None]]) -> None:
    """A store that fails does not keep the others from their turn. The first error is raised at the end."""
    errors = []
    for tenant in tenants:
        try:
            await work(tenant)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Rota:
    """Gives free room to the store with the fewest runs in hand, and of those to the one that waited most."""

    def __init__(self, tenants: Sequence[Tenant], agents: Callable[[], list[str]], wake: Signal) -> None:
        self._tenants = tenants
        self._runtime = tenants[0].settings.runtime
        self._wake = wake
        self.lookout = Lookout([self._runtime.plain(each.store).queue for each in tenants], agents, wake)
        self._turns = 0
        self._last_turn: Counter[int] = Counter()

    async def sweep(self) -> None:
        await self._runtime.blocking(self.lookout.sweep)
        for number, tenant in enumerate(self._tenants):
            if tenant.suspects.waiting:
                self.lookout.remind(number)

    async def recheck(self) -> None:
        await self._runtime.blocking(self.lookout.recheck)

    async def take_turn(self, claim: Callable[[Tenant, int], Awaitable[bool]], spawn: Spawn) -> None:
        """Makes one claim, or else waits. `claim` is told into how many shares to divide the room.

        A slow claim goes on in the background. One share is always kept back, for the others meanwhile.
        """
        numbers, pause = self.lookout.promising()
        if not numbers:
            await self._runtime.wait(self._wake, pause)
            return
        number = min(numbers, key=lambda each: (self._tenants[each].held, self._last_turn[each]))
        self._last_turn[number] = self._turns = self._turns + 1
        ended, errors = Signal(), list[Exception]()

        async def turn() -> None:
            try:
                if not await claim(self._tenants[number], len(numbers) + 1):
                    await self._runtime.blocking(self.lookout.rest, number)
            except Exception as error:
                errors.append(error)
            finally:
                self.lookout.end_claim(number, has_failed=bool(errors))
                ended.set()

        self.lookout.begin_claim(number)
        spawn(turn(), Signal())
        await self._runtime.wait(ended, _SLOW)
        if errors:
            raise errors[0]
