"""Finds how a window of history has slid: its first messages stay, the next leave, and new ones follow."""

from collections.abc import Sequence
from itertools import islice
from typing import Final, NamedTuple

import msgspec
from msgspec import Raw

# A transcript of equal messages has many places to try, and trying all would take quadratic time.
_MOST_TRIES: Final = 16

_split = msgspec.json.Decoder(list[Raw]).decode


class Slide(NamedTuple):
    kept: int
    skipped: int
    added: bytes
    """The new messages, as a JSON array."""


def find_slide(chunks: Sequence[bytes], kept: int, skipped: int, transcript: bytes) -> Slide | None:
    """Turns the stored `chunks` into `transcript`, by widening their one gap: `skipped` after `kept`."""
    try:
        old, new = [message for chunk in chunks for message in _split(chunk)], _split(transcript)
    except msgspec.DecodeError:  # a lone surrogate
        return None
    if not skipped:
        kept = next((at for at, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), len(new))
    if kept >= len(new) or old[:kept] != new[:kept]:
        return None
    earliest = max(kept + skipped + 1, len(old) + kept - len(new))
    starts = (at for at in range(earliest, len(old)) if old[at] == new[kept])
    for start in islice(starts, _MOST_TRIES):
        end = kept + len(old) - start
        if old[start:] == new[kept:end]:
            return Slide(kept, start - kept, b"[%b]" % b",".join(new[end:]))
    return None
