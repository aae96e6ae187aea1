"""Hypothesis strategies and settings that several tests share."""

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
