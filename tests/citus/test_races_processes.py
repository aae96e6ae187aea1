# ruff: noqa: F403
import pytest

from tests.postgres.test_races_processes import *
from tests.support.faces import empty


@pytest.fixture(scope="module")
def url(coordinator, tenant, tenant_url):
    empty(coordinator, tenant)
    return tenant_url
