-- One row of each awkward kind. Every time is on 2026-01-01, in UTC.
SET TIME ZONE 'UTC';
INSERT INTO migrations ("timestamp", name) VALUES (1, 'TheApplicationsOwn1');

INSERT INTO chamvi_conversations VALUES
    ('c868638a5fd3e5846830510dd2c08944dc5e8455bbe90c19fbdba27c19cbebb4', 'support', 'chat', 'main', 'room-1',
     'direct', 2);

INSERT INTO chamvi_runs (id, agent, status, trigger, usage, created_at, updated_at)
SELECT id, 'support', status, '{"id": "t", "agent": "support", "trigger": "message", "channel": "chat",
    "payload": {"text": "héllo"}, "receivedAt": "2026-01-01T00:00:00.789Z"}',
    '{"inputTokens": 3, "outputTokens": 4}', '2026-01-01', '2026-01-01'
FROM (VALUES ('early', 'completed'), ('full', 'failed'), ('waits', 'waiting'), ('chats', 'running'),
             ('long-approval', 'waiting')) AS runs (id, status);
UPDATE chamvi_runs SET output = 'null', waiting = 'null', trigger = '{"id": "t", "agent": "support",
    "trigger": "message", "source": "slack", "thread": "C1", "receivedAt": "2026-01-01T00:00:00.000Z", "odd": [1]}',
    taint = '{"at": "2026-01-01T02:00:00.123456+02:00", "source": "migration:legacy-run"}' WHERE id = 'early';
UPDATE chamvi_runs SET thread = 'C2', output = '{"n": [1, 2.5, null]}', cancel_requested = false,
    error = '{"code": "boom", "message": "it broke"}', started_at = '2026-01-01', finished_at = '2026-01-01 01:00',
    trigger = trigger || '{"address": "C2", "source": "unrelated", "idempotencyKey": "k",
        "invoker": {"id": "u", "kind": "user", "permissions": ["read"]},
        "parent": {"kind": "handoff", "runId": "gone", "agent": "triage", "depth": 1},
        "attachments": [{"id": "a", "runId": "full", "agent": "support", "mediaType": "image/png", "size": 3,
                         "createdAt": "2026-01-01T00:00:00.000Z"}]}' WHERE id = 'full';
UPDATE chamvi_runs SET waiting = '{"kind": "approval", "approvalId": "ap", "toolName": "refund", "toolCallId": "c",
    "title": "Refund?", "expiresAt": "2026-01-01T01:00:00.000Z", "notifiedAt": "2026-01-01T00:00:00.000Z",
    "options": [{"id": "y", "label": "Yes", "odd": 1}], "odd": {}}' WHERE status = 'waiting';
UPDATE chamvi_runs SET agent = 'verbose', waiting = waiting || jsonb_build_object('approvalId', repeat('x', 300))
WHERE id = 'long-approval';
UPDATE chamvi_runs r SET claim_owner = 'node-1', claim_expires_at = '2026-01-01 05:00',
    conversation_scope_id = c.id, conversation_generation = 2, conversation_agent = c.agent,
    conversation_channel = c.channel, conversation_account = c.account, conversation_chat = c.chat,
    conversation_audience = c.audience, conversation_text = 'again'
FROM chamvi_conversations c WHERE r.id = 'chats';
INSERT INTO chamvi_runs (id, agent, status, concurrency_key, trigger, usage, created_at, updated_at)
SELECT 'line-' || n, 'mailer', 'queued', 'inbox', trigger, usage, created_at, updated_at
FROM chamvi_runs, generate_series(10, 21) n WHERE id = 'waits';

INSERT INTO chamvi_steps (run_id, step_index, kind, name, input, started_at, finished_at) VALUES
    ('full', 0, 'tool', 'first', '{"q": 1}', '2026-01-01', '2026-01-01'),
    ('full', 0, 'llm', 'second', NULL, '2026-01-01', '2026-01-01'),
    ('orphan', 0, 'llm', 'lost', 'null', '2026-01-01', '2026-01-01');
INSERT INTO chamvi_checkpoints VALUES
    ('early', 0, '[]', NULL, '2026-01-01'), ('orphan', 1, '["alone"]', 'stop', '2026-01-01');
INSERT INTO chamvi_checkpoints
SELECT 'chats', 3, '[{"role": "user", "content": "日本語"}, 2]', NULL, '2026-01-01', id, 2 FROM chamvi_conversations;

INSERT INTO chamvi_idempotency_keys VALUES ('support:chât', '鍵', 'full', '2026-01-01 09:00');
INSERT INTO chamvi_locks VALUES ('nightly', 'node-1', '2026-01-01 09:00');
INSERT INTO chamvi_effects VALUES ('sql-null', NULL), ('json-null', 'null'), ('sent', '{"ok": true}');
INSERT INTO chamvi_kv VALUES ('support', 'none', 'null'), ('support', 'Z', '"\\u0000"');
INSERT INTO chamvi_docs VALUES
    ('support', 'people', 'a', '{"age": 1.0, "tags": ["x", "y"], "home": {"b": 1, "aa": 2}}'),
    ('support', 'people', 'B', '{"age": 2, "note": null}'), ('support', 'people', 'c', '[1]'),
    ('support', 'people', 'd', 'null');
INSERT INTO chamvi_artifacts VALUES ('a', 'not-stored', 'support', 'image/png', 'a.png', 3, '\x00ff10', '2026-01-01');
INSERT INTO chamvi_agent_revisions VALUES ('support', 'abc', '2026-01-01');

UPDATE chamvi_conversations SET active_run_id = 'chats', snapshot_messages = '[{"role": "user", "content": "hi"}]',
    snapshot_item_ids = '{user:full}', snapshot_note_keys = '{}', snapshot_created_at = '2026-01-01',
    snapshot_omitted = 0;
INSERT INTO chamvi_conversation_items
    (scope_id, generation, id, run_id, created_at, role, text, status, effect_key, target_channel, target_address)
SELECT c.id, i.* FROM chamvi_conversations c, (VALUES
    (1, 'user:early', 'early', timestamptz '2026-01-01', 'user', 'old', 'sent', NULL, NULL, NULL),
    (2, 'user:full', 'full', '2026-01-01', 'user', 'hi', 'sent', NULL, NULL, NULL),
    (2, 'emit:1', 'chats', '2026-01-01', 'assistant', 'hello', 'pending', 'sent', 'chat', '')) i;
INSERT INTO chamvi_conversation_notes
SELECT id, 2, 'name', 'Ada', 'chats', 'call', 0, '2026-01-01', '2026-01-01' FROM chamvi_conversations;
INSERT INTO chamvi_conversation_operations
SELECT id, 2, 'op', 'chats', 'hash', 'set', 'name', NULL, '2026-01-01' FROM chamvi_conversations;
