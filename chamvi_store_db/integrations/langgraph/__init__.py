"""LangGraph on the store: `ChamviSaver` keeps its threads, and `run_graph` runs a graph in a worker's job.

A `Thread` reads and writes one stream, whose entries `layout` describes. `recent` lets it store only what
was appended to a list. `history` reads many checkpoints, and `upkeep` prunes and copies them.
"""

# ruff: noqa: E402
from chamvi_store_db.integrations import require_framework

require_framework("langgraph", "langgraph", major=1)

from chamvi_store_db.integrations.langgraph.run import run_graph
from chamvi_store_db.integrations.langgraph.saver import ChamviSaver

__all__ = ["ChamviSaver", "run_graph"]
