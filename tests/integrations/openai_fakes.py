"""A model for the OpenAI Agents SDK that needs no network, and gives the same answer to the same history."""

import agents
from agents import Model, ModelResponse, Usage
from agents.testing import assistant_message, function_call

from chamvi_store_db import current_job
from tests.integrations.kills import called

agents.set_trace_processors([])  # the default one sends traces to OpenAI
agents.set_tracing_disabled(True)


def call(name, call_id=None, **arguments):
    return function_call(name, arguments, call_id=call_id or f"call-{name}")


class FakeModel(Model):
    """Plays the first turn whose calls have no outputs yet. After the last, it repeats the outputs."""

    model = "fake"

    def __init__(self, *turns, failures=(), step=None):
        self.turns, self.failures, self.step, self.inputs = turns, list(failures), step, []

    async def get_response(self, system_instructions, input, *args, **options):
        self.inputs.append(input)
        if self.step and current_job():
            called(self.step)
        if self.failures and (failure := self.failures.pop(0)):
            raise failure
        outputs = {item["call_id"]: item["output"] for item in input if "output" in item}
        prompt = input[-1].get("content")
        turn = next((turn for turn in self.turns if turn[0].call_id not in outputs), None)
        output = turn or [assistant_message(" | ".join(map(str, outputs.values())) or f"re: {prompt}")]
        return ModelResponse(output, Usage(requests=1, input_tokens=10, output_tokens=2), None)

    def stream_response(self, *args, **options):
        raise NotImplementedError
