import pytest

from tests.citus.conftest import CITUS_URL
from tests.store import test_contract as plain
from tests.store.test_contract import wait  # noqa: F401


class OnCitus:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, tenant):
        cls.schema = tenant
        return CITUS_URL


class TestDatabase(OnCitus, plain.TestDatabase):
    pass


class TestBatchesOfOne(OnCitus, plain.TestBatchesOfOne):
    pass


class TestUsingConnection(OnCitus, plain.TestUsingConnection):
    pass
