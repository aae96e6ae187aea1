"""`steps`."""

from chamvi_store_db.testing.contract.base import Cases
from chamvi_store_db.testing.contract.samples import make_step


class StepCases(Cases):
    def test_steps_are_stored_as_given(self) -> None:
        self.add()
        steps = [
            make_step(),
            make_step(index=1, kind="tool", name="search", input={"q": 1}, output=[2], error={"code": "x"}),
            make_step(index=2, kind="wait", name="", input=False, output=0, error=""),
        ]
        for step in steps:
            self.steps.insert(step)
        assert self.steps.find("run") == steps

    def test_steps_are_ordered_by_index_and_then_by_insertion(self) -> None:
        self.add()
        steps = [make_step(index=n * 7 % 3 * 5, name=str(50 - n)) for n in range(50)]
        for step in steps:
            self.steps.insert(step)
        assert self.steps.find("run") == sorted(steps, key=lambda step: step.index)

    def test_the_same_step_can_be_appended_twice(self) -> None:
        self.add()
        self.steps.insert(make_step())
        self.steps.insert(make_step())
        assert self.steps.find("run") == [make_step(), make_step()]

    def test_a_step_of_an_unknown_kind_is_refused(self) -> None:
        self.add()
        self.rejects(lambda kind: self.steps.insert(make_step(kind=kind)), ["other", "", None])
