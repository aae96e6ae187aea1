"""The suite itself: it fails on broken stores, and skips only what a store lacks."""

import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from chamvi_store_db.testing import SerialStoreContract, StoreContract

SUBJECTS = Path(__file__).with_name("contract_subjects.py")


def run_suite(folder, selection):
    """Runs the suite as a third party does. Gives each class's cases, as elements of a JUnit report."""
    (folder / "test_mine.py").write_text(SUBJECTS.read_text())
    options = ["--strict-markers", "-Werror", "--tb=short", "--junitxml=report.xml", "-ojunit_family=legacy"]
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options, "-k", selection]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout
    classes = defaultdict(list)
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        assert case.find("error") is None, result.stdout
        classes[case.get("classname").removeprefix("test_mine.")].append(case)
    return classes


def having(cases, path):
    return {case.get("name") for case in cases if case.find(path) is not None}


def test_a_case_is_skipped_exactly_when_it_needs_a_part_that_the_store_lacks(tmp_path):
    classes = run_suite(tmp_path, "TestSpied or TestProtocolOnly or TestWithoutConversations")
    spied, bare, chatless = (
        classes[f"Test{name}"] for name in ("Spied", "ProtocolOnly", "WithoutConversations")
    )
    need_extras, need_chats = (having(spied, f".//property[@name='{part}']") for part in ("extra", "chat"))
    assert having(spied + bare + chatless, "failure") == having(spied, "skipped") == set()
    assert having(bare, "skipped") == need_extras | need_chats
    assert having(chatless, "skipped") == need_chats
    assert 0 < len(need_chats) < len(need_extras | need_chats) < len(spied)


@pytest.mark.parametrize(
    ("broken", "among", "caught_by"),
    [
        ("TestLateExpiry", "a_lease", "test_a_lease_is_live_until_the_instant_of_its_expiry[lock]"),
        ("TestAliasing", "shared", "test_a_value_is_not_shared_with_the_caller[effect]"),
        ("TestClaimInTwoSteps", "lease", "test_race_for_a_new_or_expired_lease_has_one_winner[claim]"),
    ],
)
def test_the_suite_catches_a_broken_store_and_shows_the_values(tmp_path, broken, among, caught_by):
    cases = run_suite(tmp_path, f"{broken} and {among}")[broken]
    assert having(cases, "failure") == {caught_by}
    [failure] = (failure for case in cases for failure in case.iter("failure"))
    assert "assert " in failure.get("message")  # without rewriting, a bare AssertionError


def test_no_case_hides_another_of_the_same_name():
    names = Counter(
        name for base in StoreContract.__mro__ for name in vars(base) if not name.startswith("__")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_serial_suite_lacks_only_the_races():
    races = {name for name in dir(StoreContract) if name.startswith("test_race")}
    assert set(dir(StoreContract)) - set(dir(SerialStoreContract)) == races != set()


def test_the_clock_and_the_samples_need_no_pytest():
    code = (
        "import sys; sys.modules['pytest'] = None\n"
        "from chamvi_store_db.testing import ManualClock\n"
        "from chamvi_store_db.testing.contract.samples import make_run\n"
        "print(make_run(created_at=ManualClock().now()).created_at.year)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1970\n"
