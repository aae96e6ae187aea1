"""The cases about `queue`."""

from chamvi_store_db.testing.contract.queue.intake import IntakeCases
from chamvi_store_db.testing.contract.queue.work import WorkCases


class QueueCases(IntakeCases, WorkCases):
    pass
