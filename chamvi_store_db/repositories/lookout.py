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
        self.has_news = False
        self.look_at = _NEVER
        self.retry = _FIRST_RETRY
        self.is_failing = False
        self._watcher = wake

    def set(self) -> None:
        self.has_news = True
        self._watcher.set()


class Lookout:
    """Knows the queues by their numbers. `wake` is set whenever one of them is worth a claim."""

    def __init__(self, queues: Sequence[Queue], agents: Callable[[], list[str]], wake: Signal) -> None:
        self._posts = [_Post(queue, wake) for queue in queues]
        self._agents = agents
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
        """The queues that are worth a claim now, or else the seconds until one may be."""
        now = time.monotonic()
        numbers = [
            number
            for number, post in enumerate(self._posts)
            if post.look_at <= now or (post.has_news and not post.is_failing)
        ]
        return numbers, 0 if numbers else min(BACKSTOP, *(post.look_at - now for post in self._posts))

    @contextmanager
    def claiming(self, number: int) -> Iterator[None]:
        """Goes around a claim. A store that fails is left alone for longer than it has held up the rest."""
        post, began = self._posts[number], time.monotonic()
        post.has_news, post.look_at = False, began
        try:
            yield
        except Exception:
            now = time.monotonic()
            post.is_failing, post.look_at = True, now + max(BACKSTOP, 10 * (now - began))
            raise
        post.is_failing = False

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
            if not (posts := [post for post in group if not post.is_failing]):
                continue
            first = posts[0].queue
            first._runs.wakeups.keep_listening()
            try:
                now = max(post.queue._now() for post in posts)
                due = first._queue.any_due([post.queue._queue for post in posts], self._agents(), now)
            except Exception:  # their own claims find out which of them is at fault, and report it
                due = [True] * len(posts)
            for post, is_due in zip(posts, due, strict=True):
                if is_due:
                    post.set()
