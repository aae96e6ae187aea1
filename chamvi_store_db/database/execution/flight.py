"""One round trip: commands that go out together through libpq's pipeline, and their results."""

from contextlib import suppress
from time import monotonic
from typing import Any, Final

import psycopg
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from sqlalchemy.util import await_only

from chamvi_store_db.database.execution import driver_errors, internals
from chamvi_store_db.database.execution.driver_errors import NoAnswer
from chamvi_store_db.database.execution.internals import READABLE, READABLE_OR_WRITABLE, Steps
from chamvi_store_db.database.execution.patience import Patience, shielded

_SYNC: Final = int(ExecStatus.PIPELINE_SYNC)
_ERROR: Final = int(ExecStatus.FATAL_ERROR)
_BAD: Final = int(ConnStatus.BAD)
_CANCEL_AGAIN: Final = 0.1


class Flight:
    """However it ends, the connection is either ready for the next flight or closed."""

    __slots__ = ("_driver", "_is_async", "_landed", "_pgconn", "_unsent", "error", "results")

    def __init__(self, driver: Any, is_async: bool) -> None:
        self._driver = driver
        self._is_async = is_async
        self._pgconn: PGconn = driver.pgconn
        self._unsent = True
        self._landed = False
        self.results: list[PGresult] = []
        """One for each command, up to the first that failed."""
        self.error: psycopg.Error | None = None

    def fly(self, patience: Patience) -> None:
        """Sends what is queued on the connection, and waits for all of its results."""
        try:
            steps = patience.limit(self._exchange(), self._pgconn)
            internals.drive(steps, self._pgconn.socket, patience.interval, self._is_async)
        except NoAnswer as silence:
            self._stop(patience.for_cancel)
            # A commit that is cancelled while it waits for a standby reports success: trust only an error.
            self._landed &= self.error is not None
            self.error = silence
        except psycopg.Error as lost:
            self.error = self.error or lost  # the server's last words say more
        except BaseException:
            shielded(lambda: self._stop(patience.for_interruption), is_async=self._is_async)
            raise
        finally:
            if not self._landed:
                self._pgconn.finish()

    def _exchange(self, deadline: float | None = None) -> Steps:
        pgconn = self._pgconn
        while deadline is None or monotonic() < deadline:
            if self._unsent:
                self._unsent = bool(pgconn.flush())
            if (yield READABLE_OR_WRITABLE if self._unsent else READABLE):
                pgconn.consume_input()
            if self._collect():
                return

    def _collect(self) -> bool:
        """Takes the results that have arrived. True once that is all of them."""
        pgconn = self._pgconn
        while not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:
                if pgconn.status == _BAD:
                    raise psycopg.OperationalError("the connection is lost")
            elif (status := result.status) == _SYNC:
                pgconn.exit_pipeline_mode()
                self._landed = True
                return True
            elif self.error is None:
                if status == _ERROR:
                    self.error = driver_errors.blank(internals.error_of(result))
                else:
                    self.results.append(result)
        return False

    def _stop(self, seconds: float) -> None:
        """Cancels the statement, which would otherwise go on waiting for its lock, and commit later."""
        deadline = monotonic() + seconds
        with suppress(psycopg.Error):
            while (
                self._pgconn.pipeline_status and not self._collect() and (left := deadline - monotonic()) > 0
            ):
                cancelling = self._driver.cancel_safe(timeout=left)
                if self._is_async:
                    await_only(cancelling)
                if self._unsent:  # the server cannot commit what it has not got
                    return
                # The server ignores a cancellation that arrives between two statements.
                steps = self._exchange(min(deadline, monotonic() + _CANCEL_AGAIN))
                internals.drive(steps, self._pgconn.socket, 0.01, self._is_async)
