"""The limits that cost too much for the contract suite. Large input goes to a process of its own."""

import json
import subprocess
import sys

import pytest

from chamvi_store_db import ValidationError, create_memory_store
from chamvi_store_db.testing.contract.samples import make_checkpoint, make_run
from tests.store import large_input

MIB = 2**20


@pytest.fixture(params=["memory", "database"])
def in_process(request):
    """Runs a job of `large_input.py` on a store, and gives what it reports."""
    url = request.getfixturevalue("database_url") if request.param == "database" else "memory"

    def run(job):
        command = [sys.executable, large_input.__file__, job, url]
        return json.loads(subprocess.check_output(command, timeout=120))

    return run


def test_input_past_a_limit_is_refused_without_being_expanded(in_process):
    report = in_process("refusals")
    assert report.keys() == large_input.OVERSIZED.keys()
    for name, (limit, _) in large_input.OVERSIZED.items():
        assert report[name]["error"].startswith("ValidationError("), name
        assert limit in report[name]["error"], name
        assert len(report[name]["error"]) < 200, name


@pytest.mark.parametrize("job", ["value", "checkpoint"])
def test_a_60_mib_value_comes_back_whole(in_process, job):
    assert in_process(job)["intact"] is True


@pytest.mark.parametrize("job", ["artifact", "async-artifact"])
def test_a_250_mib_artifact_comes_back_whole_within_twice_its_size(in_process, job):
    report = in_process(job)
    assert report["intact"] is True
    assert max(report["write_peak_mib"], report["read_peak_mib"]) - report["idle_mib"] < 2 * 250


@pytest.mark.parametrize(("character", "encoded"), [("a", 1), ("é", 2), ("\0", 6)], ids=ascii)
def test_a_value_is_limited_by_its_encoded_size_to_the_byte(character, encoded):
    store = create_memory_store()
    count, rest = divmod(64 * MIB - 2, encoded)
    largest = character * count + "a" * rest
    store.effects.save("key", largest)
    with pytest.raises(ValidationError, match="64 MiB"):
        store.effects.save("key", largest + "a")


def test_bytes_are_limited_by_the_size_of_their_stored_form():
    store = create_memory_store()
    largest = bytes((64 * MIB - len('{"$bytes":0,\t"$bytes":""}')) // 4 * 3)
    store.effects.save("key", largest)
    assert store.effects.find_one("key").result == largest
    with pytest.raises(ValidationError, match="64 MiB"):
        store.effects.save("key", largest + b"a")


def test_a_transcript_cannot_grow_past_the_limit_by_small_appends(any_store):
    any_store.runs.insert(make_run())
    messages = ["a" * (64 * MIB - len('["",1]'))]
    for more in ([], [1]):
        messages += more
        any_store.checkpoints.save(make_checkpoint(messages=messages))
    with pytest.raises(ValidationError, match="64 MiB"):
        any_store.checkpoints.save(make_checkpoint(messages=[*messages, 2]))
    assert any_store.checkpoints.find_one("run").messages[1:] == [1]


def test_many_keys_fit_in_one_call(any_store):
    mapping = {str(n): n for n in range(70_000)}  # a statement takes at most 65,535 parameters
    any_store.state.set_many("agent", mapping)
    assert any_store.state.find_many("agent", mapping) == mapping
