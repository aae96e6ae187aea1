"""Adapters for agent frameworks. Each module needs the extra of its name, and this one imports none."""

from importlib import metadata


def require_framework(extra: str, distribution: str, *, major: int | str) -> None:
    """Says what to install, unless the major version that the adapter is tested on is there.

    An adapter calls this before it imports its framework. `major` may be a text such as "0.30".
    """
    advice = (
        f'run `pip install ".[{extra}]"` in the checkout of chamvi_store_db,'
        f' or `pip install "WHEEL[{extra}]"` with the path of its wheel'
    )
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"this adapter needs {distribution}: {advice}") from None
    if not version.startswith(f"{major}."):
        raise ImportError(f"this adapter is tested on {distribution} {major}.x, not on {version}: {advice}")
