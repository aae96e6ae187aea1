"""Hypothesis strategies and settings that several tests share."""

from collections import deque
from pathlib import PurePosixPath

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# A store's fixture serves all the examples of a test, which therefore clean up for themselves.
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

# Every character, but for the one sequence that JSON reads back as another: a high and a low surrogate.
texts = st.lists(
    st.text(max_size=5) | st.sampled_from(["\0", "\udc08", "\ud83d.", "\\u0000", '"']), max_size=3
)
texts = texts.map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
json_values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)

# What comes back exactly: JSON, bytes, NaN and the infinities, and what looks like their marks.
_keys = texts | st.sampled_from(["$bytes", "$float"])
_exact_scalars = scalars | st.binary(max_size=5) | st.sampled_from(["nan", "inf", "-inf"]).map(float)
exact_values = st.recursive(
    _exact_scalars | st.sampled_from(["NaN", "AA==", "\t"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_keys, inner, max_size=4),
    max_leaves=12,
)


def _containers(pairs):
    def sequence(kind, items):
        return kind(value for value, _ in items), [form for _, form in items]

    def mapping(items):
        return tuple({key: pair[side] for key, pair in items.items()} for side in (0, 1))

    sequences = st.builds(sequence, st.sampled_from([list, tuple, deque]), st.lists(pairs, max_size=4))
    return sequences | st.dictionaries(_keys, pairs, max_size=4).map(mapping)


# A value, and what it is read back as.
values_and_forms = st.recursive(
    _exact_scalars.map(lambda value: (value, value))
    | st.builds(lambda kind, data: (kind(data), data), st.sampled_from([bytearray, memoryview]), st.binary())
    | (st.sets(st.integers()) | st.frozensets(texts)).map(lambda members: (members, sorted(members)))
    | st.sampled_from(["a", "/a/b.txt"]).map(lambda path: (PurePosixPath(path), path)),
    _containers,
    max_leaves=12,
)
