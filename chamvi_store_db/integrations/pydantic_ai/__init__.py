"""pydantic-ai on the worker: a capability that makes an agent's runs durable."""

from chamvi_store_db.integrations import require_framework

require_framework("pydantic-ai", "pydantic-ai-slim", major=2)

from chamvi_store_db.integrations.pydantic_ai.capability import ChamviDurability  # noqa: E402

__all__ = ["ChamviDurability"]
