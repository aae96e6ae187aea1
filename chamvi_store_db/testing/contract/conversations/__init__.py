"""The cases about `conversations`."""

from chamvi_store_db.testing.contract.conversations.ids import IdCases
from chamvi_store_db.testing.contract.conversations.journal import JournalCases
from chamvi_store_db.testing.contract.conversations.notes import NoteCases
from chamvi_store_db.testing.contract.conversations.prune import PruneCases
from chamvi_store_db.testing.contract.conversations.recall import RecallCases
from chamvi_store_db.testing.contract.conversations.retries import RetryCases
from chamvi_store_db.testing.contract.conversations.scopes import ScopeCases
from chamvi_store_db.testing.contract.conversations.turns import TurnCases


class ConversationCases(
    ScopeCases, IdCases, TurnCases, RecallCases, JournalCases, RetryCases, NoteCases, PruneCases
):
    pass
