"""The contract suite as one class to inherit from."""

import pytest

# Before their import, or a failing case would not show the values that it compared.
_TOPICS = (
    "absence artifacts base chat conversations intake journal leases limits notes progress prune races"
    " retention runs state turns values work"
)
pytest.register_assert_rewrite(*(f"{__package__}.{topic}" for topic in _TOPICS.split()))

from chamvi_store_db.testing.contract import (  # noqa: E402
    absence,
    artifacts,
    conversations,
    intake,
    journal,
    leases,
    limits,
    notes,
    progress,
    prune,
    races,
    retention,
    runs,
    state,
    turns,
    values,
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
