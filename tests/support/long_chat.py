"""A long chat in seconds, for plans and benchmarks. The rows are those that the store would write."""

from tests.support.bulk import execute


def fill(engine, scope, count, now):
    """Adds `count` items to the scope's generation: an input and its sent reply for each run."""
    execute(
        engine,
        "INSERT INTO chamvi_conversation_items"
        " (scope_id, generation, id, run_id, created_at, role, text, status)"
        " SELECT :id, :generation, (ARRAY['user:', 'reply:'])[n % 2 + 1] || 'old-' || n / 2, 'old-' || n / 2,"
        " :now, (ARRAY['user', 'assistant'])[n % 2 + 1], repeat('word ', 20), 'sent'"
        " FROM generate_series(0, :count - 1) n",
        id=scope.id,
        generation=scope.generation,
        count=count,
        now=now,
    )
    counted = "UPDATE chamvi_conversations SET item_count = item_count + :count WHERE id = :id"
    execute(engine, counted, id=scope.id, count=count)
