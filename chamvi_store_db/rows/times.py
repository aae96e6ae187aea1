"""Times as the backends give them."""

from datetime import UTC, datetime
from typing import Any


def utc(moment: Any) -> Any:
    """A stored time as an aware one. The database gives them in UTC, without a zone."""
    return moment and datetime.combine(moment, moment.time(), UTC)
