"""The OpenAI Agents SDK on the store: a session, and runs that survive their worker."""

from chamvi_store_db.integrations import require_framework

require_framework("openai-agents", "openai-agents", major="0.30")

from chamvi_store_db.integrations.openai_agents.runner import run_agent  # noqa: E402
from chamvi_store_db.integrations.openai_agents.session import ChamviSession  # noqa: E402

__all__ = ["ChamviSession", "run_agent"]
