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
