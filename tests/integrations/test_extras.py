import runpy
from importlib import metadata

import pytest

from tests.support.operators import ROOT


@pytest.mark.parametrize(("extra", "untested"), [("openai-agents", "0.31.0"), ("pydantic-ai", "3.0.0")])
def test_a_missing_or_untested_framework_says_what_to_install(monkeypatch, extra, untested):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    module = ROOT / "chamvi_store_db/integrations" / extra.replace("-", "_") / "__init__.py"
    for version, problem in ((absent, f"needs {extra}"), (lambda name: untested, f"not on {untested}")):
        monkeypatch.setattr(metadata, "version", version)
        with pytest.raises(ImportError, match=rf'{problem}.*pip install "\.\[{extra}\]"'):
            runpy.run_path(module)
