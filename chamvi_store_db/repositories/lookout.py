"""Which of many stores may have a due run, without asking each of them in turn."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Final

from chamvi_store_db.concurrency import Signal
from chamvi_store_db.repositories.queue import Queue
from chamvi_store_db.repositories.waiting import BACKSTOP

_TOGETHER: Final = 50
"""The most stores that one statement looks at. It takes a lock on each of their indexes as it is planned."""
_FIRST_RETRY: Final = 0.01
_NEVER: Final = float("inf")


class _Post(Signal):
    """One store's place in the watch. The store's wake-ups set it."""

    def __init__(self, queue: Queue, wake: Signal) -> None:
        super().__init__()
        self.queue = queue
        self.has_news = self.is_claiming = False
        self.look_at = 0.0
        self.retry = _FIRST_RETRY
        self.is_doubted = False
        """It is looked at alone, since it may be why a look at several failed."""
        self.is_failing = False
        """It gets no claim until a look at it has worked."""
        self._watcher = wake

    def set(self) -> None:
        self.has_news = True
        self._watcher.set()


class Lookout:
    """Knows the queues by their numbers. `wake` is set whenever one of them is worth a claim."""

    def __init__(self, queues: Sequence[Queue], agents: Callable[[], list[str]], wake: Signal) -> None:
        self._posts = [_Post(queue, wake) for queue in queues]
        self._agents = agents
        self._wake = wake
        kinds: dict[Hashable, list[_Post]] = {}
        for post in self._posts:
            kinds.setdefault(post.queue._queue.neighbourhood, []).append(post)
        self._groups = [
            posts[start : start + _TOGETHER]
            for posts in kinds.values()
            for start in range(0, len(posts), _TOGETHER)
        ]

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for post in self._posts:
                stack.enter_context(post.queue._runs.wakeups.listening(post))
            yield

    def promising(self) -> tuple[list[int], float]:
        """The queues that are worth a claim now, and the seconds until one may be."""
        now = time.monotonic()
        waits = {
            number: 0 if post.has_news else post.look_at - now
            for number, post in enumerate(self._posts)
            if not (post.is_failing or post.is_claiming)
        }
        return [number for number in waits if waits[number] <= 0], min([BACKSTOP, *waits.values()])

    def begin_claim(self, number: int) -> None:
        """After its claim the queue is promising again, unless that has failed or called `rest`."""
        post = self._posts[number]
        post.is_claiming, post.has_news, post.look_at = True, False, time.monotonic()

    def end_claim(self, number: int, *, has_failed: bool) -> None:
        post = self._posts[number]
        if has_failed:
            post.is_failing = post.is_doubted = True
        post.is_claiming = False
        self._wake.set()

    def remind(self, number: int) -> None:
        self._posts[number].set()

    def rest(self, number: int) -> None:
        """After a claim that found nothing, works out when the next one is worth making."""
        post = self._posts[number]
        overdue, next_due = post.queue._queue.outlook(self._agents(), now := post.queue._now())
        pause = min(post.queue._runs.wakeups.next_look(), post.retry if overdue else _NEVER)
        post.retry = min(post.retry * 2, BACKSTOP) if overdue else _FIRST_RETRY
        if pause > BACKSTOP:  # `sweep` comes sooner
            pause = _NEVER
        post.look_at = time.monotonic() + min(pause, (next_due - now).total_seconds() if next_due else _NEVER)

    def sweep(self) -> None:
        """Finds the runs that no wake-up has told of. Call it every `BACKSTOP` seconds."""
        for group in self._groups:
            group[0].queue._runs.wakeups.keep_listening()
            if posts := [post for post in group if not post.is_doubted]:
                try:
                    self._look_at(posts)
                except Exception:  # `recheck` finds out which of them is at fault, and reports it
                    for post in posts:
                        post.is_doubted = True

    def recheck(self) -> None:
        """`sweep`, for the doubted queues. Call it apart from that, since it may hang on one of them."""
        errors = []
        for post in (post for post in self._posts if post.is_doubted):
            try:
                self._look_at([post])
            except Exception as error:
                post.is_failing = True
                errors.append(error)
            else:
                post.is_failing = post.is_doubted = False
                post.set()
        if errors:
            raise errors[0]

    def _look_at(self, posts: list[_Post]) -> None:
        now, tables = max(post.queue._now() for post in posts), [post.queue._queue for post in posts]
        for post, is_due in zip(posts, tables[0].any_due(tables, self._agents(), now), strict=True):
            if is_due:
                post.set()
