"""What a store remembers of the transcripts that it has lately saved or loaded."""

import threading
from collections import OrderedDict
from typing import Final

from chamvi_store_db.transcripts.deltas import Hint
from chamvi_store_db.transcripts.remembered import OBJECT_BYTES

_REMEMBERED_RUNS: Final = 10_000
_REMEMBERED_BYTES: Final = 64 * 2**20


def _weight(hint: Hint) -> int:
    """About how many bytes it holds on to."""
    messages = hint.head.size + OBJECT_BYTES * hint.messages.objects if hint.messages else 0
    return messages + sum(map(len, hint.chunks))


class Hints:
    """The hint of each recently saved or loaded run. The latest few also hold on to their messages."""

    def __init__(self) -> None:
        self._hints: OrderedDict[str, Hint] = OrderedDict()
        self._weights: OrderedDict[str, int] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()
        self.get = self._hints.get

    def put(self, run_id: str, hint: Hint) -> None:
        with self._lock:
            self._hints[run_id] = hint
            self._hints.move_to_end(run_id)
            self._weight -= self._weights.pop(run_id, 0)
            if weight := _weight(hint):
                self._weights[run_id] = weight
                self._weight += weight
            if len(self._hints) > _REMEMBERED_RUNS:
                self._weight -= self._weights.pop(self._hints.popitem(last=False)[0], 0)
            while self._weight > _REMEMBERED_BYTES:
                oldest, weight = self._weights.popitem(last=False)
                self._weight -= weight
                self._hints[oldest] = Hint(self._hints[oldest].head)

    def let_go(self, run_id: str) -> None:
        """Frees the messages of a run that this process has stopped working on."""
        if (hint := self.get(run_id)) and _weight(hint):
            self.put(run_id, Hint(hint.head))
