"""The contract suite as one class to inherit from."""

# ruff: noqa: E402
import pkgutil
from pathlib import Path

import pytest

# Before their import, or a failing case would not show the values that it compared.
_MODULES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
pytest.register_assert_rewrite(*(f"{__package__}.{name}" for name in _MODULES - {"samples", "suite"}))

from chamvi_store_db.testing.contract.absence import AbsenceCases
from chamvi_store_db.testing.contract.agent_revisions import AgentRevisionCases
from chamvi_store_db.testing.contract.artifacts import ArtifactCases
from chamvi_store_db.testing.contract.checkpoints import CheckpointCases
from chamvi_store_db.testing.contract.conversations import ConversationCases
from chamvi_store_db.testing.contract.effects import EffectCases
from chamvi_store_db.testing.contract.idempotency import IdempotencyCases
from chamvi_store_db.testing.contract.limits import LimitCases
from chamvi_store_db.testing.contract.locks import LockCases
from chamvi_store_db.testing.contract.queue import QueueCases
from chamvi_store_db.testing.contract.queue.waiting import WaitingCases
from chamvi_store_db.testing.contract.races import RaceCases
from chamvi_store_db.testing.contract.retention import RetentionCases
from chamvi_store_db.testing.contract.runs import RunCases
from chamvi_store_db.testing.contract.state import StateCases
from chamvi_store_db.testing.contract.steps import StepCases
from chamvi_store_db.testing.contract.streams import StreamCases
from chamvi_store_db.testing.contract.transactions import TransactionCases
from chamvi_store_db.testing.contract.values import ValueCases


class SerialStoreContract(
    RunCases,
    StepCases,
    CheckpointCases,
    IdempotencyCases,
    LockCases,
    EffectCases,
    StateCases,
    ArtifactCases,
    AgentRevisionCases,
    ConversationCases,
    QueueCases,
    RetentionCases,
    StreamCases,
    TransactionCases,
    AbsenceCases,
    ValueCases,
    LimitCases,
):
    """`StoreContract` without its races, for a store that only one thread can use."""


class StoreContract(SerialStoreContract, RaceCases, WaitingCases):
    """A test class inherits this, and adds a `store` fixture: an empty store on the `clock` fixture."""
