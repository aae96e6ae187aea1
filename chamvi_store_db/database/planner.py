"""The settings under which every statement of the store is planned and run. They end with the call."""

from collections.abc import Mapping
from typing import Final

PLANNER_SETTINGS: Final[Mapping[str, str]] = {
    # A plan is kept for as long as its connection, so it must not suit only a table that is still small.
    "enable_seqscan": "off",
    "plan_cache_mode": "force_generic_plan",
    # A scan that cannot be avoided now looks costly enough to compile, which takes longer than it does.
    "jit": "off",
}
ON_CITUS: Final[Mapping[str, str]] = {
    # Citus can plan most statements only once it has their parameters, and fails if it is not allowed to.
    "plan_cache_mode": "auto",
}


def value_of(name: str) -> str:
    """A setting's value, as SQL."""
    plain = f"'{PLANNER_SETTINGS[name]}'"
    if name not in ON_CITUS:
        return plain
    return (
        f"CASE WHEN current_setting('citus.version', true) IS NULL THEN {plain} ELSE '{ON_CITUS[name]}' END"
    )
