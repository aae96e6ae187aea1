"""Watches a graph's nodes through LangChain's callbacks, for what the saver is not told: names and usage."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_HIDDEN
from langgraph.errors import ParentCommand

from chamvi_store_db.integrations.langgraph.thread import Ending
from chamvi_store_db.records.runs import Usage
from chamvi_store_db.worker.journal import added


@dataclass
class Node:
    """One task of the graph, or of a subgraph."""

    namespace: str
    """LangGraph's: `name:task id` for each node around it and for itself, joined by `|`."""
    task_id: str
    name: str
    is_call: bool
    """Whether it is a `@task`."""
    began: float = field(default_factory=time.monotonic)
    usage: Usage | None = None
    has_model: bool = False
    has_succeeded: bool = False
    run_id: UUID | None = None
    """Of the present try, in LangChain's callbacks."""

    def add(self, usage: Usage | None) -> None:
        self.has_model = True
        if usage:
            self.usage = added(self.usage or Usage(), usage)


class Nodes(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nodes: dict[str, Node] = {}
        self._tries: dict[UUID, Node] = {}
        self._models: dict[UUID, Node] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        metadata = details.get("metadata") or {}
        namespace = metadata.get("langgraph_checkpoint_ns")
        if not namespace or TAG_HIDDEN in (details.get("tags") or ()):
            return
        task_id = namespace.rpartition(":")[2]
        with self._lock:
            if (node := self._nodes.get(task_id)) is None:
                names = (part.rpartition(":")[0] for part in namespace.split("|"))
                name, is_call = "/".join(filter(None, names)), metadata["langgraph_path"][-1] is True
                node = self._nodes[task_id] = Node(namespace, task_id, name, is_call)
            if node.run_id is None:  # or else this is a chain inside the node
                node.run_id, self._tries[run_id] = run_id, node

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        if node := self._tries.pop(run_id, None):
            node.has_succeeded = True

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        if node := self._tries.pop(run_id, None):
            node.run_id, node.has_succeeded = None, isinstance(error, ParentCommand)

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **details: Any) -> None:
        namespace = (details.get("metadata") or {}).get("langgraph_checkpoint_ns", "")
        if node := self._nodes.get(namespace.rpartition(":")[2]):
            self._models[run_id] = node

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        self.on_llm_start(serialized, messages, run_id=run_id, **details)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if node := self._models.pop(run_id, None):
            for choices in response.generations:  # each choice repeats the usage of the whole request
                counts = getattr(getattr(next(iter(choices), None), "message", None), "usage_metadata", None)
                with self._lock:
                    node.add(counts and Usage(counts["input_tokens"], counts["output_tokens"]))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self._models.pop(run_id, None)

    def ended_by(self, ending: Ending) -> list[Node]:
        """A round's checkpoint can be stored before the writes of its own nodes are."""
        with self._lock:
            if ending.task_id is not None:
                nodes = [self._nodes[ending.task_id]] if ending.task_id in self._nodes else []
            else:
                succeeded = (node for node in self._nodes.values() if node.has_succeeded)
                nodes = [node for node in succeeded if node.namespace.rpartition("|")[0] == ending.namespace]
            return [each for node in nodes for each in self._with_inner(node)]

    def drop(self, node: Node) -> None:
        with self._lock:
            self._nodes.pop(node.task_id, None)

    def _with_inner(self, node: Node) -> list[Node]:
        """A node's success ends its calls too. Inner nodes that left no write count for it."""
        calls = []
        for inner in [
            each for each in self._nodes.values() if each.namespace.startswith(f"{node.namespace}|")
        ]:
            if not inner.is_call:
                del self._nodes[inner.task_id]
                if inner.has_model:
                    node.add(inner.usage)
            elif inner.has_succeeded and node.has_succeeded:
                calls.append(inner)
        return [*calls, node]
