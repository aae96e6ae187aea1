"""The cases about `queue`."""

from chamvi_store_db.testing.contract.queue.families import FamilyCases
from chamvi_store_db.testing.contract.queue.intake import IntakeCases
from chamvi_store_db.testing.contract.queue.order import OrderCases
from chamvi_store_db.testing.contract.queue.progress import ProgressCases
from chamvi_store_db.testing.contract.queue.submit import SubmitCases
from chamvi_store_db.testing.contract.queue.waiting import BlockingInTransactionCases
from chamvi_store_db.testing.contract.queue.work import WorkCases


class QueueCases(
    IntakeCases, SubmitCases, OrderCases, WorkCases, ProgressCases, FamilyCases, BlockingInTransactionCases
):
    pass
