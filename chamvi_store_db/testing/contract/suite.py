"""The contract suite as one class to inherit from."""

# ruff: noqa: E402
import pytest

# Before their import, or a failing case would not show the values that it compared.
_TOPICS = (
    "absence artifacts base checkpoints conversations limits locks queue races retention runs state values"
)
pytest.register_assert_rewrite(*(f"{__package__}.{topic}" for topic in _TOPICS.split()))

from chamvi_store_db.testing.contract import (
    absence,
    artifacts,
    limits,
    races,
    retention,
    runs,
    state,
    values,
)
from chamvi_store_db.testing.contract import checkpoints as progress
from chamvi_store_db.testing.contract import locks as leases
from chamvi_store_db.testing.contract.conversations import (
    journal,
    notes,
    prune,
    turns,
)
from chamvi_store_db.testing.contract.conversations import scopes as conversations
from chamvi_store_db.testing.contract.queue import (
    intake,
    work,
)


class SerialStoreContract(
    runs.RunCases,
    progress.ProgressCases,
    leases.LeaseCases,
    state.StateCases,
    artifacts.ArtifactCases,
    absence.AbsenceCases,
    values.ValueCases,
    limits.LimitCases,
    intake.IntakeCases,
    work.WorkCases,
    retention.RetentionCases,
    conversations.ConversationCases,
    turns.TurnCases,
    journal.JournalCases,
    notes.NoteCases,
    prune.PruneCases,
):
    """`StoreContract` without its races, for a store that only one thread can use."""


class StoreContract(SerialStoreContract, races.RaceCases):
    """A test class inherits this, and adds a `store` fixture: an empty store on the `clock` fixture."""
