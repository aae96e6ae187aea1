"""The declarative models of the `chamvi_*` tables.

Query them freely. Write through the store, which keeps the derived columns right.
"""

from chamvi_store_db.models.base import Base, metadata
from chamvi_store_db.models.conversations import (
    ConversationItemModel,
    ConversationModel,
    ConversationNoteModel,
    ConversationOperationModel,
)
from chamvi_store_db.models.data import (
    AgentRevisionModel,
    ArtifactModel,
    DocumentModel,
    EffectModel,
    IdempotencyKeyModel,
    LockModel,
    StateModel,
)
from chamvi_store_db.models.runs import (
    AgentLimitModel,
    CheckpointMessagesModel,
    CheckpointModel,
    KeyLineModel,
    RunModel,
    RunWaitModel,
    StepModel,
)
from chamvi_store_db.models.streams import StreamEntryModel, StreamModel, StreamReceiptModel

__all__ = [
    "AgentLimitModel",
    "AgentRevisionModel",
    "ArtifactModel",
    "Base",
    "CheckpointMessagesModel",
    "CheckpointModel",
    "ConversationItemModel",
    "ConversationModel",
    "ConversationNoteModel",
    "ConversationOperationModel",
    "DocumentModel",
    "EffectModel",
    "IdempotencyKeyModel",
    "KeyLineModel",
    "LockModel",
    "RunModel",
    "RunWaitModel",
    "StateModel",
    "StepModel",
    "StreamEntryModel",
    "StreamModel",
    "StreamReceiptModel",
    "metadata",
]
