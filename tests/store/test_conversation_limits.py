"""The defaults and the bounds of `ConversationLimits`."""

from datetime import timedelta

import pytest

from chamvi_store_db import ConversationLimits, ValidationError


@pytest.mark.parametrize(
    ("field", "least", "default", "most"),
    [
        ("max_items", 1, 20, 100),
        ("max_history_bytes", 1, 32_768, 131_072),
        ("max_notes_bytes", 1, 8_192, 32_768),
        ("max_item_bytes", 1, 65_536, 65_536),
        ("max_stored_items", 1, None, 2**63 - 1),
        ("retention", timedelta(milliseconds=1), None, timedelta(days=36_525)),
    ],
)
def test_conversation_limits_are_checked_on_construction(field, least, default, most):
    assert getattr(ConversationLimits(), field) == default
    for good in (least, default, most):
        assert getattr(ConversationLimits(**{field: good}), field) == good
    for bad in (least // 2, most + least, True, 1.0, *([None] if default else [])):
        with pytest.raises(ValidationError, match=field):
            ConversationLimits(**{field: bad})
