"""`effects`."""

from chamvi_store_db import Effect
from chamvi_store_db.testing.contract.base import Cases


class EffectCases(Cases):
    def test_the_last_saved_effect_wins(self) -> None:
        self.effects.save("key", {"first": 1})
        self.effects.save("other", 0)
        self.effects.save("key", {"second": 2})
        assert self.effects.find_one("key") == Effect({"second": 2})

    def test_the_first_inserted_effect_wins_until_a_save(self) -> None:
        insert = self.extra("effects.insert")
        assert [insert("key", None, run_id="never-stored"), insert("key", "second")] == [True, False]
        assert self.effects.find_one("key") == Effect(None)
        self.effects.save("key", "done")
        assert self.effects.find_one("key") == Effect("done")
