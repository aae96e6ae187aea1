-- The queue's statements as the server gets them, in their usual shapes. Nothing runs this file.
-- A test keeps it current: CHAMVI_RENDER=1 make test ARGS="-k rendered"

-- queue.submit, with an idempotency key

WITH live AS MATERIALIZED
  (SELECT chamvi_idempotency_keys.run_id
  FROM chamvi_idempotency_keys
  WHERE chamvi_idempotency_keys.digest = $1::BYTEA AND (chamvi_idempotency_keys.expires_at > $2::timestamptz)
      IS true),
stored AS MATERIALIZED
  (SELECT chamvi_runs.id, chamvi_runs.attempts
  FROM chamvi_runs
  WHERE chamvi_runs.id = $3::TEXT),
won AS
  (INSERT INTO chamvi_idempotency_keys (digest, scope, key, run_id, expires_at)
  SELECT $1::BYTEA, $4::TEXT, $5::TEXT, $6::TEXT, $7::timestamptz
  WHERE NOT (EXISTS
      (SELECT live.run_id
      FROM live)) AND NOT (EXISTS
      (SELECT stored.id, stored.attempts
      FROM stored))
  ON CONFLICT (digest) DO UPDATE
  SET scope = excluded.scope, key = excluded.key, run_id = excluded.run_id, expires_at = excluded.expires_at
  WHERE chamvi_idempotency_keys.expires_at <= $2::timestamptz
  RETURNING chamvi_idempotency_keys.run_id),
inserted AS
  (INSERT INTO chamvi_runs (id, agent, status, trigger, parent_id, is_child, attachment_ids, usage,
      created_at, updated_at, concurrency_key, thread, output, error, waiting, approval_id, wait_artifact_ids,
      option_digests, taint, claim_owner, claim_expires_at, cancel_requested, conversation_scope_id,
      conversation_generation, conversation_agent, conversation_channel, conversation_account,
      conversation_chat, conversation_audience, conversation_text, started_at, finished_at, available_at,
      answer, attempts, priority, labels, label_digests, ready_at, key_place, claim_floor)
  SELECT $3::TEXT, $8::TEXT, $9::TEXT, $10::JSON, $11::TEXT, $12::BOOLEAN, $13::TEXT[], $14::JSON,
      $15::timestamptz, $16::timestamptz, $17::TEXT, $18::TEXT, $19::JSON, $20::JSON, $21::JSON, $22::TEXT,
      $23::TEXT[], $24::BYTEA[], $25::JSON, $26::TEXT, $27::timestamptz, $28::BOOLEAN, $29::TEXT,
      $30::INTEGER, $31::TEXT, $32::TEXT, $33::TEXT, $34::TEXT, $35::TEXT, $36::TEXT, $37::timestamptz,
      $38::timestamptz, $39::timestamptz, $40::JSON, $41::INTEGER, $42::SMALLINT, $43::JSON, $44::BYTEA[],
      $45::timestamptz, $46::TEXT, $47::timestamptz
  WHERE EXISTS
    (SELECT won.run_id
    FROM won)
  RETURNING chamvi_runs.id)
SELECT true AS created, inserted.id AS run_id
FROM inserted
UNION ALL SELECT false, live.run_id
FROM live
UNION ALL SELECT false, stored.id
FROM stored
WHERE NOT (EXISTS
    (SELECT live.run_id
    FROM live));

-- queue.claim_next, for given agents

WITH RECURSIVE lanes(agent, priority, timed, due_at, arrival) AS
  (SELECT first.agent, first.priority, first.timed, first.due_at, first.arrival
  FROM unnest($1::TEXT[]) AS agent(name)
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = agent.name
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS first ON true
  UNION ALL SELECT following.agent, following.priority, following.timed, following.due_at, following.arrival
  FROM lanes
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = lanes.agent AND (run.priority, run.timed) > (lanes.priority,
        lanes.timed)
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS following ON true),
met AS
  (SELECT
    (SELECT true
    FROM lanes
    WHERE
      (SELECT true
      FROM chamvi_agent_limits
      WHERE chamvi_agent_limits.agent = lanes.agent LIMIT 1) IS NOT NULL LIMIT 1) IS NOT NULL AS met_limit,
    (SELECT true
    FROM chamvi_runs AS later
    WHERE later.key_place = 'later' AND later.available_at <= $2::timestamptz
    ORDER BY later.available_at LIMIT 1) IS NOT NULL AS met_later),
taken AS MATERIALIZED
  (SELECT oldest.id, oldest.agent, oldest.priority, oldest.timed, oldest.due_at, oldest.arrival
  FROM
    (SELECT DISTINCT lanes.priority
    FROM lanes
    WHERE NOT lanes.timed OR lanes.due_at <= $2::timestamptz
    ORDER BY lanes.priority DESC) AS level
  JOIN LATERAL
    (SELECT front.id, front.agent, front.priority, front.timed, front.due_at, front.arrival
    FROM lanes
    JOIN LATERAL
      (SELECT run.id, run.agent, run.priority, run.timed, run.due_at, run.arrival
      FROM chamvi_runs AS run
      WHERE run.agent = lanes.agent AND run.priority = lanes.priority AND run.timed = lanes.timed AND
          run.due_at IS NOT NULL AND (run.due_at, run.arrival) >= (lanes.due_at, lanes.arrival) AND run.due_at
          <= CASE WHEN lanes.timed THEN $2::timestamptz ELSE 'infinity' END AND (run.claim_expires_at IS NULL
          OR run.claim_expires_at <= $2::timestamptz)
      ORDER BY run.due_at, run.arrival LIMIT $3::BIGINT FOR NO KEY UPDATE SKIP LOCKED) AS front ON true
    WHERE (NOT lanes.timed OR lanes.due_at <= $2::timestamptz) AND lanes.priority = level.priority
    ORDER BY front.due_at, front.arrival LIMIT $3::BIGINT) AS oldest ON true
  WHERE NOT
    (SELECT met.met_later OR met.met_limit
    FROM met) LIMIT $3::BIGINT),
share AS MATERIALIZED
  (SELECT 24000 / greatest(
      (SELECT count(*) AS count_1
      FROM taken), 1) AS bytes),
claimed AS
  (UPDATE chamvi_runs
  SET status='running', claim_owner=($4::TEXT || CAST(chamvi_runs.arrival AS TEXT)),
      claim_expires_at=$5::timestamptz, updated_at=$2::timestamptz,
      started_at=coalesce(chamvi_runs.started_at, $2::timestamptz), available_at=NULL,
      attempts=(least(chamvi_runs.attempts, 2147483646) + 1), claim_floor=$5::timestamptz, claim_lapsed=false,
      wait_id=NULL, lost_claims=CASE WHEN (chamvi_runs.status = 'running') THEN chamvi_runs.lost_claims + 1
      ELSE 0 END
  WHERE chamvi_runs.id = any(array(
        (SELECT taken.id
        FROM taken)))
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims)
SELECT met.met_limit, met.met_later, claimed.id, claimed.agent, claimed.status, CASE WHEN
    (pg_column_size(claimed.trigger) > share.bytes OR octet_length(json_send(claimed.trigger)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.trigger) END AS trigger, claimed.concurrency_key, claimed.thread,
    CASE WHEN (pg_column_size(claimed.output) > share.bytes OR octet_length(json_send(claimed.output)) >
    share.bytes) THEN ''::bytea ELSE json_send(claimed.output) END AS output, CASE WHEN
    (pg_column_size(claimed.error) > share.bytes OR octet_length(json_send(claimed.error)) > share.bytes) THEN
    ''::bytea ELSE json_send(claimed.error) END AS error, json_send(claimed.usage) AS usage, CASE WHEN
    (pg_column_size(claimed.waiting) > share.bytes OR octet_length(json_send(claimed.waiting)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.waiting) END AS waiting, CASE WHEN (pg_column_size(claimed.taint) >
    share.bytes OR octet_length(json_send(claimed.taint)) > share.bytes) THEN ''::bytea ELSE
    json_send(claimed.taint) END AS taint, claimed.claim_owner, timezone('UTC', claimed.claim_expires_at) AS
    claim_expires_at, claimed.cancel_requested, timezone('UTC', claimed.created_at) AS created_at,
    timezone('UTC', claimed.updated_at) AS updated_at, timezone('UTC', claimed.started_at) AS started_at,
    timezone('UTC', claimed.finished_at) AS finished_at, claimed.conversation_scope_id,
    claimed.conversation_generation, claimed.conversation_agent, claimed.conversation_channel,
    claimed.conversation_account, claimed.conversation_chat, claimed.conversation_audience, CASE WHEN
    (octet_length(claimed.conversation_text) > share.bytes) THEN NULL ELSE claimed.conversation_text END AS
    conversation_text, timezone('UTC', claimed.available_at) AS available_at, CASE WHEN
    (pg_column_size(claimed.answer) > share.bytes OR octet_length(json_send(claimed.answer)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.answer) END AS answer, claimed.attempts, claimed.approval_id,
    claimed.priority, CASE WHEN (pg_column_size(claimed.labels) > share.bytes OR
    octet_length(json_send(claimed.labels)) > share.bytes) THEN ''::bytea ELSE json_send(claimed.labels) END
    AS labels, claimed.claim_lapsed, claimed.awaited, claimed.retries, claimed.lost_claims, taken.timed,
    timezone('UTC', taken.due_at) AS due_at, taken.arrival
FROM met
JOIN share ON true
LEFT OUTER JOIN (claimed
  FULL OUTER JOIN taken ON claimed.id = taken.id) ON true;

-- queue.record_progress, as a heartbeat

UPDATE chamvi_runs
SET claim_expires_at=$1::timestamptz, updated_at=$2::timestamptz, claim_floor=CASE WHEN
    (chamvi_runs.claim_floor - $2::timestamptz >= $1::timestamptz - chamvi_runs.claim_floor) THEN
    chamvi_runs.claim_floor ELSE $1::timestamptz END, claim_lapsed=false
WHERE chamvi_runs.id = $3::TEXT AND (chamvi_runs.status IN ('running')) IS true AND (chamvi_runs.claim_owner =
    $4::TEXT) IS true AND NOT ((chamvi_runs.claim_expires_at > $2::timestamptz AND NOT
    chamvi_runs.claim_lapsed) IS NOT true AND
    (SELECT true
    FROM chamvi_agent_limits
    WHERE chamvi_agent_limits.agent = chamvi_runs.agent LIMIT 1) IS NOT NULL)
RETURNING chamvi_runs.cancel_requested, timezone('UTC', chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a keyed step

WITH run AS
  (SELECT chamvi_runs.id, false AS is_later
  FROM chamvi_runs
  WHERE (chamvi_runs.status IN ('running')) IS true AND (chamvi_runs.claim_owner = $1::TEXT) IS true AND NOT
      ((chamvi_runs.claim_expires_at > $2::timestamptz AND NOT chamvi_runs.claim_lapsed) IS NOT true AND
      (SELECT true
      FROM chamvi_agent_limits
      WHERE chamvi_agent_limits.agent = chamvi_runs.agent LIMIT 1) IS NOT NULL) AND chamvi_runs.id = $3::TEXT
          FOR NO KEY UPDATE),
steps AS
  (INSERT INTO chamvi_steps (run_id, step_index, kind, name, input, output, error, started_at, finished_at,
      usage, key)
  SELECT step.run_id, step.step_index, step.kind, step.name, step.input, step.output, step.error,
      step.started_at, step.finished_at, step.usage, step.key
  FROM
    (SELECT unnest($4::TEXT[]) AS run_id, unnest($5::INTEGER[]) AS step_index, unnest($6::TEXT[]) AS kind,
        unnest($7::TEXT[]) AS name, unnest($8::JSON[]) AS input, unnest($9::JSON[]) AS output,
        unnest($10::JSON[]) AS error, unnest($11::timestamptz[]) AS started_at, unnest($12::timestamptz[]) AS
        finished_at, unnest($13::JSON[]) AS usage, unnest($14::TEXT[]) AS key) AS step
  WHERE (step.run_id IN
      (SELECT run.id
      FROM run)) IS true
  ON CONFLICT DO NOTHING
  RETURNING chamvi_steps.run_id, chamvi_steps.key IS NOT NULL AND chamvi_steps.error IS NULL AS advances),
outcome AS MATERIALIZED
  (SELECT run.id, run.is_later, run.is_later OR run.id IN
    (SELECT steps.run_id
    FROM steps
    WHERE steps.advances) AS advanced, run.id IN
    (SELECT steps.run_id
    FROM steps) AS is_news
  FROM run)
UPDATE chamvi_runs
SET error=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.error END, waiting=CASE WHEN outcome.advanced
    THEN NULL ELSE chamvi_runs.waiting END, claim_expires_at=$15::timestamptz, updated_at=$2::timestamptz,
    answer=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.answer END, attempts=CASE WHEN
    outcome.advanced THEN 0 ELSE chamvi_runs.attempts END, approval_id=CASE WHEN outcome.advanced THEN NULL
    ELSE chamvi_runs.approval_id END, wait_artifact_ids=CASE WHEN outcome.advanced THEN NULL ELSE
    chamvi_runs.wait_artifact_ids END, option_digests=CASE WHEN outcome.advanced THEN NULL ELSE
    chamvi_runs.option_digests END, claim_floor=CASE WHEN (chamvi_runs.claim_floor - $2::timestamptz >=
    $15::timestamptz - chamvi_runs.claim_floor) THEN chamvi_runs.claim_floor ELSE $15::timestamptz END,
    claim_lapsed=false
FROM outcome
WHERE chamvi_runs.id = $3::TEXT AND outcome.id IS NOT NULL
RETURNING chamvi_runs.cancel_requested, timezone('UTC', chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a whole checkpoint

WITH run AS
  (SELECT chamvi_runs.id,
    (SELECT true
    FROM chamvi_checkpoints
    WHERE chamvi_checkpoints.run_id = $1::TEXT AND chamvi_checkpoints.step_index >= $2::INTEGER LIMIT 1) IS
        NULL AS is_later
  FROM chamvi_runs
  WHERE (chamvi_runs.status IN ('running')) IS true AND (chamvi_runs.claim_owner = $3::TEXT) IS true AND
      chamvi_runs.id = $4::TEXT FOR NO KEY UPDATE),
heads AS
  (INSERT INTO chamvi_checkpoints (run_id, epoch, step_index, finish_reason, created_at,
      conversation_scope_id, conversation_generation, message_count, size, digest)
  SELECT run.id, 0, $2::INTEGER, $5::TEXT, $6::timestamptz, $7::TEXT, $8::INTEGER, $9::INTEGER, $10::INTEGER,
      $11::BYTEA
  FROM run
  ON CONFLICT (run_id) DO UPDATE
  SET step_index = excluded.step_index, finish_reason = excluded.finish_reason, created_at =
      excluded.created_at, conversation_scope_id = excluded.conversation_scope_id, conversation_generation =
      excluded.conversation_generation, epoch = (chamvi_checkpoints.epoch + 1), kept = excluded.kept, skipped
      = excluded.skipped, message_count = excluded.message_count, size = excluded.size, digest =
      excluded.digest
  WHERE chamvi_checkpoints.step_index <= excluded.step_index
  RETURNING chamvi_checkpoints.run_id, chamvi_checkpoints.epoch, chamvi_checkpoints.skipped),
saved AS
  (SELECT run.id, run.is_later, heads.epoch, heads.skipped
  FROM run, heads
  WHERE heads.run_id = run.id),
added AS
  (INSERT INTO chamvi_checkpoint_messages (run_id, epoch, position, messages)
  SELECT saved.id, saved.epoch, saved.skipped + $12::INTEGER, $13::JSON
  FROM saved),
dropped AS
  (DELETE FROM chamvi_checkpoint_messages USING saved
  WHERE chamvi_checkpoint_messages.run_id = any(ARRAY[saved.id]) AND chamvi_checkpoint_messages.epoch <
      saved.epoch AND saved.epoch > 0)
UPDATE chamvi_runs
SET error=CASE WHEN saved.is_later THEN NULL ELSE chamvi_runs.error END, waiting=CASE WHEN saved.is_later THEN
    NULL ELSE chamvi_runs.waiting END, updated_at=$14::timestamptz, answer=CASE WHEN saved.is_later THEN NULL
    ELSE chamvi_runs.answer END, attempts=CASE WHEN saved.is_later THEN 0 ELSE chamvi_runs.attempts END,
    approval_id=CASE WHEN saved.is_later THEN NULL ELSE chamvi_runs.approval_id END, wait_artifact_ids=CASE
    WHEN saved.is_later THEN NULL ELSE chamvi_runs.wait_artifact_ids END, option_digests=CASE WHEN
    saved.is_later THEN NULL ELSE chamvi_runs.option_digests END
FROM saved
WHERE chamvi_runs.id = $4::TEXT AND saved.id IS NOT NULL
RETURNING chamvi_runs.cancel_requested, timezone('UTC', chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a step and new messages

WITH run AS
  (SELECT chamvi_runs.id, false AS is_later
  FROM chamvi_runs
  WHERE (chamvi_runs.status IN ('running')) IS true AND (chamvi_runs.claim_owner = $1::TEXT) IS true AND
      chamvi_runs.id = $2::TEXT FOR NO KEY UPDATE),
saved AS
  (UPDATE chamvi_checkpoints
  SET step_index=$3::INTEGER, finish_reason=$4::TEXT, created_at=$5::timestamptz,
      conversation_scope_id=$6::TEXT, conversation_generation=$7::INTEGER, message_count=$8::INTEGER,
      size=$9::INTEGER, digest=$10::BYTEA
  FROM run
  WHERE chamvi_checkpoints.run_id = $11::TEXT AND run.id IS NOT NULL AND chamvi_checkpoints.step_index =
      $12::INTEGER AND chamvi_checkpoints.digest = $13::BYTEA
  RETURNING run.id, run.is_later, chamvi_checkpoints.epoch, chamvi_checkpoints.skipped),
added AS
  (INSERT INTO chamvi_checkpoint_messages (run_id, epoch, position, messages)
  SELECT saved.id, saved.epoch, saved.skipped + $14::INTEGER, $15::JSON
  FROM saved),
steps AS
  (INSERT INTO chamvi_steps (run_id, step_index, kind, name, input, output, error, started_at, finished_at,
      usage, key)
  SELECT step.run_id, step.step_index, step.kind, step.name, step.input, step.output, step.error,
      step.started_at, step.finished_at, step.usage, step.key
  FROM
    (SELECT unnest($16::TEXT[]) AS run_id, unnest($17::INTEGER[]) AS step_index, unnest($18::TEXT[]) AS kind,
        unnest($19::TEXT[]) AS name, unnest($20::JSON[]) AS input, unnest($21::JSON[]) AS output,
        unnest($22::JSON[]) AS error, unnest($23::timestamptz[]) AS started_at, unnest($24::timestamptz[]) AS
        finished_at, unnest($25::JSON[]) AS usage, unnest($26::TEXT[]) AS key) AS step
  WHERE (step.run_id IN
      (SELECT saved.id
      FROM saved)) IS true)
UPDATE chamvi_runs
SET error=NULL, waiting=NULL, updated_at=$27::timestamptz, answer=NULL, attempts=0, approval_id=NULL,
    wait_artifact_ids=NULL, option_digests=NULL
FROM saved
WHERE chamvi_runs.id = $2::TEXT AND saved.id IS NOT NULL
RETURNING chamvi_runs.cancel_requested, timezone('UTC', chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.renew

WITH claims AS
  (SELECT given.number, locked.id, locked.needs_room, seen.claim_expires_at, coalesce(locked.cancel_requested,
      seen.cancel_requested) AS cancel_requested
  FROM unnest($1::TEXT[], $2::TEXT[]) WITH ORDINALITY AS given(id, owner, number)
  JOIN LATERAL
    (SELECT run.id, run.cancel_requested, run.claim_expires_at, (run.claim_expires_at > $3::timestamptz AND
        NOT run.claim_lapsed) IS NOT true AND
      (SELECT true
      FROM chamvi_agent_limits
      WHERE chamvi_agent_limits.agent = run.agent LIMIT 1) IS NOT NULL AS needs_room
    FROM chamvi_runs AS run
    WHERE run.id = given.id AND (run.status = 'running') IS true AND run.claim_owner = given.owner LIMIT 1) AS
        seen ON true
  LEFT OUTER JOIN LATERAL
    (SELECT run.id, run.cancel_requested, run.claim_expires_at, (run.claim_expires_at > $3::timestamptz AND
        NOT run.claim_lapsed) IS NOT true AND
      (SELECT true
      FROM chamvi_agent_limits
      WHERE chamvi_agent_limits.agent = run.agent LIMIT 1) IS NOT NULL AS needs_room
    FROM chamvi_runs AS run
    WHERE run.id = given.id AND (run.status = 'running') IS true AND run.claim_owner = given.owner FOR NO KEY
        UPDATE OF run SKIP LOCKED) AS locked ON true),
renewed AS
  (UPDATE chamvi_runs
  SET claim_expires_at=$4::timestamptz, updated_at=$5::timestamptz, claim_floor=CASE WHEN
      (chamvi_runs.claim_floor - $3::timestamptz >= $4::timestamptz - chamvi_runs.claim_floor) THEN
      chamvi_runs.claim_floor ELSE $4::timestamptz END, claim_lapsed=false
  WHERE chamvi_runs.id = any(array(
        (SELECT claims.id
        FROM claims
        WHERE NOT claims.needs_room))))
SELECT array_agg(claims.number) AS fenced, array_agg(claims.number) FILTER (WHERE claims.cancel_requested) AS
    cancelled, array_agg(claims.number) FILTER (WHERE claims.needs_room) AS needs_room,
    array_agg(claims.number) FILTER (WHERE claims.id IS NULL) AS locked, array_agg(timezone('UTC',
    claims.claim_expires_at)) FILTER (WHERE claims.id IS NULL) AS expiries
FROM claims;

-- queue.submit, of a child with a concurrency key

INSERT INTO chamvi_key_lines (agent, concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT
FROM
  (SELECT $2::TEXT AS agent, $3::TEXT AS concurrency_key) AS wanted
WHERE
  (SELECT true
  FROM chamvi_key_lines AS line
  WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key FOR NO KEY UPDATE) IS NOT
      false
ON CONFLICT (agent, concurrency_key) DO UPDATE
SET locked_by = excluded.locked_by;

WITH parent AS
  (SELECT parent.status = 'cancelled' OR parent.cancel_requested IS true AS stopped
  FROM chamvi_runs AS parent
  WHERE parent.id = $1::TEXT FOR KEY SHARE),
place AS MATERIALIZED
  (SELECT CASE WHEN ($2::TEXT = 'behind' AND
      (SELECT true
      FROM chamvi_runs AS member
      WHERE member.agent = line.agent AND member.concurrency_key = line.concurrency_key AND member.key_place =
          'first'
      ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) IS NULL) THEN 'first' ELSE
          $2::TEXT END AS key_place
  FROM
    (SELECT $3::TEXT AS agent, $4::TEXT AS concurrency_key) AS line),
inserted AS
  (INSERT INTO chamvi_runs (id, agent, status, trigger, parent_id, is_child, attachment_ids, usage,
      created_at, updated_at, concurrency_key, thread, output, error, waiting, approval_id, wait_artifact_ids,
      option_digests, taint, claim_owner, claim_expires_at, cancel_requested, conversation_scope_id,
      conversation_generation, conversation_agent, conversation_channel, conversation_account,
      conversation_chat, conversation_audience, conversation_text, started_at, finished_at, available_at,
      answer, attempts, priority, labels, label_digests, ready_at, key_place, claim_floor)
  SELECT $5::TEXT, $3::TEXT, CASE WHEN
    (SELECT parent.stopped
    FROM parent) THEN 'cancelled' ELSE $6::TEXT END, $7::JSON, $1::TEXT, $8::BOOLEAN, $9::TEXT[], $10::JSON,
        $11::timestamptz, $12::timestamptz, $4::TEXT, $13::TEXT, $14::JSON, $15::JSON, $16::JSON, $17::TEXT,
        $18::TEXT[], $19::BYTEA[], $20::JSON, $21::TEXT, $22::timestamptz, $23::BOOLEAN, $24::TEXT,
        $25::INTEGER, $26::TEXT, $27::TEXT, $28::TEXT, $29::TEXT, $30::TEXT, $31::TEXT, $32::timestamptz, CASE
        WHEN
    (SELECT parent.stopped
    FROM parent) THEN $33::timestamptz ELSE $34::timestamptz END, CASE WHEN
    (SELECT parent.stopped
    FROM parent) THEN NULL ELSE $35::timestamptz END, $36::JSON, $37::INTEGER, $38::SMALLINT, $39::JSON,
        $40::BYTEA[], $41::timestamptz, CASE WHEN
    (SELECT parent.stopped
    FROM parent) THEN NULL ELSE
    (SELECT place.key_place
    FROM place) END, $42::timestamptz
  ON CONFLICT (id) DO NOTHING
  RETURNING chamvi_runs.id)
SELECT EXISTS
  (SELECT inserted.id
  FROM inserted) AS created, $5::TEXT AS run_id;

WITH lines AS
  (SELECT wanted.agent, wanted.concurrency_key, first.id AS first_id, best.id AS best_id, first.queued AND
      (NOT best.queued OR best.arrival < first.arrival) AS outranked,
    (SELECT true
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        IS NOT NULL
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) IS NULL AS is_empty
  FROM
    (SELECT $1::TEXT AS agent, $2::TEXT AS concurrency_key) AS wanted
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'first'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS first ON true
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'behind'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS best ON true
  WHERE
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key) = $3::BIGINT),
now_behind AS
  (UPDATE chamvi_runs
  SET key_place='behind'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.first_id
        FROM lines
        WHERE lines.outranked))) AND (chamvi_runs.status = 'queued') IS true
  RETURNING chamvi_runs.id),
now_first AS
  (UPDATE chamvi_runs
  SET key_place='first'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.best_id
        FROM lines
        WHERE lines.first_id IS NULL OR lines.first_id = any(array(
              (SELECT now_behind.id
              FROM now_behind))))))
  RETURNING chamvi_runs.id)
DELETE FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
      (SELECT
        (SELECT line.ctid
        FROM chamvi_key_lines AS line
        WHERE line.agent = lines.agent AND line.concurrency_key = lines.concurrency_key) AS anon_2
      FROM lines
      WHERE lines.is_empty)));

-- queue.pause_for

UPDATE chamvi_runs
SET awaited=true
WHERE chamvi_runs.id = any(array(
      (SELECT named.id
      FROM
        (SELECT anon_1.id, anon_1.agent, anon_1.concurrency_key
        FROM unnest($1::TEXT[]) AS anon_2(value)
        JOIN LATERAL
          (SELECT named.id, named.agent, named.concurrency_key
          FROM chamvi_runs AS named
          WHERE (named.status IN ('queued', 'running', 'waiting', 'interrupted')) IS true AND named.id =
              anon_2.value LIMIT 1 FOR NO KEY UPDATE) AS anon_1 ON true) AS named)));

WITH pending AS MATERIALIZED
  (SELECT anon_3.id, anon_3.agent, anon_3.concurrency_key
  FROM unnest($1::TEXT[]) AS anon_4(value)
  JOIN LATERAL
    (SELECT named.id, named.agent, named.concurrency_key
    FROM chamvi_runs AS named
    WHERE (named.status IN ('queued', 'running', 'waiting', 'interrupted')) IS true AND named.awaited AND
        named.id = anon_4.value LIMIT 1 FOR NO KEY UPDATE) AS anon_3 ON true),
paused AS
  (UPDATE chamvi_runs
  SET status=CASE WHEN (
      (SELECT count(*) AS count_1
      FROM pending) = 0) THEN 'interrupted' ELSE $2::TEXT END, waiting=$3::JSON, claim_owner=$4::TEXT,
          claim_expires_at=$5::timestamptz, updated_at=$6::timestamptz, available_at=CASE WHEN (
      (SELECT count(*) AS count_1
      FROM pending) = 0) THEN NULL ELSE $7::timestamptz END, answer=$8::JSON, attempts=$9::INTEGER,
          approval_id=$10::TEXT, wait_artifact_ids=$11::TEXT[], option_digests=$12::BYTEA[], claim_floor=CASE
          WHEN (chamvi_runs.claim_floor - $13::timestamptz >= $5::timestamptz - chamvi_runs.claim_floor) THEN
          chamvi_runs.claim_floor ELSE $5::timestamptz END, claim_lapsed=false, wait_id=$14::BIGINT,
          waits_left=
    (SELECT count(*) AS count_1
    FROM pending)
  WHERE chamvi_runs.id = $15::TEXT AND (chamvi_runs.status IN ('running')) IS true AND
      (chamvi_runs.claim_owner = $16::TEXT) IS true AND (chamvi_runs.cancel_requested IS NOT true) IS true AND
    (SELECT true
    FROM pending
    WHERE pending.agent = chamvi_runs.agent AND pending.concurrency_key = chamvi_runs.concurrency_key LIMIT 1)
        IS NULL
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims),
noted AS
  (INSERT INTO chamvi_run_waits (waiter_id, awaited_id, wait_id, pending)
  SELECT paused.id, named.id AS id_1, $14::BIGINT, named.id IN
    (SELECT pending.id
    FROM pending) AS anon_2
  FROM paused
  JOIN unnest($1::TEXT[]) AS named(id) ON true
  ON CONFLICT (waiter_id, awaited_id) DO UPDATE
  SET wait_id = excluded.wait_id, pending = excluded.pending)
SELECT paused.id, paused.agent, paused.status, CASE WHEN (pg_column_size(paused.trigger) > 24000 OR
    octet_length(json_send(paused.trigger)) > 24000) THEN ''::bytea ELSE json_send(paused.trigger) END AS
    trigger, paused.concurrency_key, paused.thread, CASE WHEN (pg_column_size(paused.output) > 24000 OR
    octet_length(json_send(paused.output)) > 24000) THEN ''::bytea ELSE json_send(paused.output) END AS
    output, CASE WHEN (pg_column_size(paused.error) > 24000 OR octet_length(json_send(paused.error)) > 24000)
    THEN ''::bytea ELSE json_send(paused.error) END AS error, json_send(paused.usage) AS usage, CASE WHEN
    (pg_column_size(paused.waiting) > 24000 OR octet_length(json_send(paused.waiting)) > 24000) THEN ''::bytea
    ELSE json_send(paused.waiting) END AS waiting, CASE WHEN (pg_column_size(paused.taint) > 24000 OR
    octet_length(json_send(paused.taint)) > 24000) THEN ''::bytea ELSE json_send(paused.taint) END AS taint,
    paused.claim_owner, timezone('UTC', paused.claim_expires_at) AS claim_expires_at, paused.cancel_requested,
    timezone('UTC', paused.created_at) AS created_at, timezone('UTC', paused.updated_at) AS updated_at,
    timezone('UTC', paused.started_at) AS started_at, timezone('UTC', paused.finished_at) AS finished_at,
    paused.conversation_scope_id, paused.conversation_generation, paused.conversation_agent,
    paused.conversation_channel, paused.conversation_account, paused.conversation_chat,
    paused.conversation_audience, CASE WHEN (octet_length(paused.conversation_text) > 24000) THEN NULL ELSE
    paused.conversation_text END AS conversation_text, timezone('UTC', paused.available_at) AS available_at,
    CASE WHEN (pg_column_size(paused.answer) > 24000 OR octet_length(json_send(paused.answer)) > 24000) THEN
    ''::bytea ELSE json_send(paused.answer) END AS answer, paused.attempts, paused.approval_id,
    paused.priority, CASE WHEN (pg_column_size(paused.labels) > 24000 OR
    octet_length(json_send(paused.labels)) > 24000) THEN ''::bytea ELSE json_send(paused.labels) END AS
    labels, paused.claim_lapsed, paused.awaited, paused.retries, paused.lost_claims
FROM paused;

-- queue.set_limit

INSERT INTO chamvi_agent_limits (agent, running, locked_by) VALUES ($1::TEXT, $2::INTEGER, $3::BIGINT)
ON CONFLICT (agent) DO UPDATE
SET running = excluded.running, locked_by = excluded.locked_by;

-- queue.claim_next, once it has met a limit

WITH RECURSIVE lanes(agent, priority, timed, due_at, arrival) AS
  (SELECT first.agent, first.priority, first.timed, first.due_at, first.arrival
  FROM unnest($1::TEXT[]) AS agent(name)
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = agent.name
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS first ON true
  UNION ALL SELECT following.agent, following.priority, following.timed, following.due_at, following.arrival
  FROM lanes
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = lanes.agent AND (run.priority, run.timed) > (lanes.priority,
        lanes.timed)
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS following ON true),
locked AS
  (UPDATE chamvi_agent_limits
  SET locked_by=$2::BIGINT
  WHERE chamvi_agent_limits.agent = any(array(
        (SELECT wanted.agent
        FROM chamvi_agent_limits AS wanted
        WHERE wanted.agent = any(array(
              (SELECT lanes.agent
              FROM lanes
              WHERE NOT lanes.timed OR lanes.due_at <= $3::timestamptz))) AND wanted.running > 0 FOR NO KEY
                  UPDATE SKIP LOCKED)))
  RETURNING chamvi_agent_limits.agent)
UPDATE chamvi_runs
SET claim_lapsed=true
WHERE chamvi_runs.id = any(array(
      (SELECT expired.id
      FROM locked
      JOIN LATERAL
        (SELECT claimed.id
        FROM chamvi_runs AS claimed
        WHERE claimed.agent = locked.agent AND claimed.status = 'running' AND claimed.claim_owner IS NOT NULL
            AND NOT claimed.claim_lapsed AND claimed.claim_expires_at <= $3::timestamptz
        ORDER BY claimed.created_at, claimed.id COLLATE "POSIX" FOR NO KEY UPDATE SKIP LOCKED) AS expired ON
            true)));

WITH RECURSIVE lanes(agent, priority, timed, due_at, arrival) AS
  (SELECT first.agent, first.priority, first.timed, first.due_at, first.arrival
  FROM unnest($1::TEXT[]) AS agent(name)
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = agent.name
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS first ON true
  UNION ALL SELECT following.agent, following.priority, following.timed, following.due_at, following.arrival
  FROM lanes
  JOIN LATERAL
    (SELECT run.agent, run.priority, run.timed, run.due_at, run.arrival
    FROM chamvi_runs AS run
    WHERE run.due_at IS NOT NULL AND run.agent = lanes.agent AND (run.priority, run.timed) > (lanes.priority,
        lanes.timed)
    ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival LIMIT 1) AS following ON true),
met AS
  (SELECT
    (SELECT true
    FROM lanes
    WHERE
      (SELECT true
      FROM chamvi_agent_limits
      WHERE chamvi_agent_limits.agent = lanes.agent LIMIT 1) IS NOT NULL LIMIT 1) IS NOT NULL AS met_limit,
    (SELECT true
    FROM chamvi_runs AS later
    WHERE later.key_place = 'later' AND later.available_at <= $2::timestamptz
    ORDER BY later.available_at LIMIT 1) IS NOT NULL AS met_later),
rooms AS MATERIALIZED
  (SELECT chamvi_agent_limits.agent, CASE WHEN (chamvi_agent_limits.locked_by = $3::BIGINT) THEN
      greatest(chamvi_agent_limits.running -
      (SELECT count(*) AS count_2
      FROM LATERAL
        (SELECT claimed.id
        FROM chamvi_runs AS claimed
        WHERE claimed.agent = chamvi_agent_limits.agent AND claimed.status = 'running' AND claimed.claim_owner
            IS NOT NULL AND NOT claimed.claim_lapsed
        ORDER BY claimed.created_at, claimed.id COLLATE "POSIX") AS claims), 0) ELSE 0 END AS room
  FROM chamvi_agent_limits
  WHERE chamvi_agent_limits.agent = any(array(
        (SELECT lanes.agent
        FROM lanes
        WHERE NOT lanes.timed OR lanes.due_at <= $2::timestamptz)))),
taken AS MATERIALIZED
  (SELECT ranked.id, ranked.agent, ranked.priority, ranked.timed, ranked.due_at, ranked.arrival, ranked.number
  FROM
    (SELECT fronts.id, fronts.agent, fronts.priority, fronts.timed, fronts.due_at, fronts.arrival,
        row_number() OVER (PARTITION BY fronts.agent
      ORDER BY fronts.priority DESC, fronts.due_at, fronts.arrival) AS number
    FROM
      (SELECT front.id, front.agent, front.priority, front.timed, front.due_at, front.arrival
      FROM lanes
      JOIN LATERAL
        (SELECT run.id, run.agent, run.priority, run.timed, run.due_at, run.arrival
        FROM chamvi_runs AS run
        WHERE run.agent = lanes.agent AND run.priority = lanes.priority AND run.timed = lanes.timed AND
            run.due_at IS NOT NULL AND (run.due_at, run.arrival) >= (lanes.due_at, lanes.arrival) AND
            run.due_at <= CASE WHEN lanes.timed THEN $2::timestamptz ELSE 'infinity' END AND
            (run.claim_expires_at IS NULL OR run.claim_expires_at <= $2::timestamptz)
        ORDER BY run.due_at, run.arrival LIMIT least($4::BIGINT,
            (SELECT rooms.room
            FROM rooms
            WHERE rooms.agent = lanes.agent)) FOR NO KEY UPDATE SKIP LOCKED) AS front ON true
      WHERE NOT lanes.timed OR lanes.due_at <= $2::timestamptz) AS fronts) AS ranked
  WHERE ranked.number <= least($4::BIGINT,
      (SELECT rooms.room
      FROM rooms
      WHERE rooms.agent = ranked.agent)) AND NOT
    (SELECT met.met_later
    FROM met)
  ORDER BY ranked.priority DESC, ranked.due_at, ranked.arrival LIMIT $4::BIGINT),
share AS MATERIALIZED
  (SELECT 24000 / greatest(
      (SELECT count(*) AS count_1
      FROM taken), 1) AS bytes),
claimed AS
  (UPDATE chamvi_runs
  SET status='running', claim_owner=($5::TEXT || CAST(chamvi_runs.arrival AS TEXT)),
      claim_expires_at=$6::timestamptz, updated_at=$2::timestamptz,
      started_at=coalesce(chamvi_runs.started_at, $2::timestamptz), available_at=NULL,
      attempts=(least(chamvi_runs.attempts, 2147483646) + 1), claim_floor=$6::timestamptz, claim_lapsed=false,
      wait_id=NULL, lost_claims=CASE WHEN (chamvi_runs.status = 'running') THEN chamvi_runs.lost_claims + 1
      ELSE 0 END
  WHERE chamvi_runs.id = any(array(
        (SELECT taken.id
        FROM taken)))
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims)
SELECT met.met_limit, met.met_later, claimed.id, claimed.agent, claimed.status, CASE WHEN
    (pg_column_size(claimed.trigger) > share.bytes OR octet_length(json_send(claimed.trigger)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.trigger) END AS trigger, claimed.concurrency_key, claimed.thread,
    CASE WHEN (pg_column_size(claimed.output) > share.bytes OR octet_length(json_send(claimed.output)) >
    share.bytes) THEN ''::bytea ELSE json_send(claimed.output) END AS output, CASE WHEN
    (pg_column_size(claimed.error) > share.bytes OR octet_length(json_send(claimed.error)) > share.bytes) THEN
    ''::bytea ELSE json_send(claimed.error) END AS error, json_send(claimed.usage) AS usage, CASE WHEN
    (pg_column_size(claimed.waiting) > share.bytes OR octet_length(json_send(claimed.waiting)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.waiting) END AS waiting, CASE WHEN (pg_column_size(claimed.taint) >
    share.bytes OR octet_length(json_send(claimed.taint)) > share.bytes) THEN ''::bytea ELSE
    json_send(claimed.taint) END AS taint, claimed.claim_owner, timezone('UTC', claimed.claim_expires_at) AS
    claim_expires_at, claimed.cancel_requested, timezone('UTC', claimed.created_at) AS created_at,
    timezone('UTC', claimed.updated_at) AS updated_at, timezone('UTC', claimed.started_at) AS started_at,
    timezone('UTC', claimed.finished_at) AS finished_at, claimed.conversation_scope_id,
    claimed.conversation_generation, claimed.conversation_agent, claimed.conversation_channel,
    claimed.conversation_account, claimed.conversation_chat, claimed.conversation_audience, CASE WHEN
    (octet_length(claimed.conversation_text) > share.bytes) THEN NULL ELSE claimed.conversation_text END AS
    conversation_text, timezone('UTC', claimed.available_at) AS available_at, CASE WHEN
    (pg_column_size(claimed.answer) > share.bytes OR octet_length(json_send(claimed.answer)) > share.bytes)
    THEN ''::bytea ELSE json_send(claimed.answer) END AS answer, claimed.attempts, claimed.approval_id,
    claimed.priority, CASE WHEN (pg_column_size(claimed.labels) > share.bytes OR
    octet_length(json_send(claimed.labels)) > share.bytes) THEN ''::bytea ELSE json_send(claimed.labels) END
    AS labels, claimed.claim_lapsed, claimed.awaited, claimed.retries, claimed.lost_claims, taken.timed,
    timezone('UTC', taken.due_at) AS due_at, taken.arrival
FROM met
JOIN share ON true
LEFT OUTER JOIN (claimed
  FULL OUTER JOIN taken ON claimed.id = taken.id) ON true;

-- queue.finish, of a child with a concurrency key

INSERT INTO chamvi_key_lines (agent, concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT
FROM
  (SELECT line.agent, line.concurrency_key
  FROM
    (SELECT run.agent, run.concurrency_key
    FROM chamvi_runs AS run
    WHERE run.id = $2::TEXT LIMIT ALL OFFSET 0) AS line
  WHERE line.concurrency_key IS NOT NULL
  ORDER BY line.agent, line.concurrency_key LIMIT ALL OFFSET 0) AS wanted
WHERE
  (SELECT true
  FROM chamvi_key_lines AS line
  WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key FOR NO KEY UPDATE) IS NOT
      false
ON CONFLICT (agent, concurrency_key) DO UPDATE
SET locked_by = excluded.locked_by;

WITH changed AS
  (UPDATE chamvi_runs
  SET status=$1::TEXT, output=$2::JSON, error=$3::JSON, waiting=$4::JSON, claim_owner=$5::TEXT,
      claim_expires_at=$6::timestamptz, updated_at=$7::timestamptz, finished_at=$8::timestamptz,
      available_at=$9::timestamptz, answer=$10::JSON, approval_id=$11::TEXT, wait_artifact_ids=$12::TEXT[],
      option_digests=$13::BYTEA[], key_place=CASE WHEN (chamvi_runs.concurrency_key IS NULL OR $1::TEXT IN
      ('completed', 'failed', 'cancelled')) THEN NULL WHEN ($1::TEXT != 'queued' AND chamvi_runs.key_place =
      'first' AND chamvi_runs.agent = chamvi_runs.agent AND chamvi_runs.concurrency_key =
      chamvi_runs.concurrency_key) THEN 'first' WHEN ($1::TEXT = 'queued' AND $9::timestamptz >
      $14::timestamptz) THEN 'later' ELSE 'behind' END, claim_floor=CASE WHEN (chamvi_runs.claim_floor -
      $14::timestamptz >= $6::timestamptz - chamvi_runs.claim_floor) THEN chamvi_runs.claim_floor ELSE
      $6::timestamptz END, claim_lapsed=false
  WHERE chamvi_runs.id = $15::TEXT AND (chamvi_runs.status IN ('running')) IS true AND
      (chamvi_runs.claim_owner = $16::TEXT) IS true AND (chamvi_runs.concurrency_key IS NULL OR
      (SELECT line.locked_by
      FROM chamvi_key_lines AS line
      WHERE line.agent = chamvi_runs.agent AND line.concurrency_key = chamvi_runs.concurrency_key) =
          $17::BIGINT)
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims)
SELECT changed.id, changed.agent, changed.status, CASE WHEN (pg_column_size(changed.trigger) > 24000 OR
    octet_length(json_send(changed.trigger)) > 24000) THEN ''::bytea ELSE json_send(changed.trigger) END AS
    trigger, changed.concurrency_key, changed.thread, CASE WHEN (pg_column_size(changed.output) > 24000 OR
    octet_length(json_send(changed.output)) > 24000) THEN ''::bytea ELSE json_send(changed.output) END AS
    output, CASE WHEN (pg_column_size(changed.error) > 24000 OR octet_length(json_send(changed.error)) >
    24000) THEN ''::bytea ELSE json_send(changed.error) END AS error, json_send(changed.usage) AS usage, CASE
    WHEN (pg_column_size(changed.waiting) > 24000 OR octet_length(json_send(changed.waiting)) > 24000) THEN
    ''::bytea ELSE json_send(changed.waiting) END AS waiting, CASE WHEN (pg_column_size(changed.taint) > 24000
    OR octet_length(json_send(changed.taint)) > 24000) THEN ''::bytea ELSE json_send(changed.taint) END AS
    taint, changed.claim_owner, timezone('UTC', changed.claim_expires_at) AS claim_expires_at,
    changed.cancel_requested, timezone('UTC', changed.created_at) AS created_at, timezone('UTC',
    changed.updated_at) AS updated_at, timezone('UTC', changed.started_at) AS started_at, timezone('UTC',
    changed.finished_at) AS finished_at, changed.conversation_scope_id, changed.conversation_generation,
    changed.conversation_agent, changed.conversation_channel, changed.conversation_account,
    changed.conversation_chat, changed.conversation_audience, CASE WHEN
    (octet_length(changed.conversation_text) > 24000) THEN NULL ELSE changed.conversation_text END AS
    conversation_text, timezone('UTC', changed.available_at) AS available_at, CASE WHEN
    (pg_column_size(changed.answer) > 24000 OR octet_length(json_send(changed.answer)) > 24000) THEN ''::bytea
    ELSE json_send(changed.answer) END AS answer, changed.attempts, changed.approval_id, changed.priority,
    CASE WHEN (pg_column_size(changed.labels) > 24000 OR octet_length(json_send(changed.labels)) > 24000) THEN
    ''::bytea ELSE json_send(changed.labels) END AS labels, changed.claim_lapsed, changed.awaited,
    changed.retries, changed.lost_claims
FROM changed;

WITH settled AS
  (UPDATE chamvi_run_waits
  SET pending=false
  WHERE chamvi_run_waits.awaited_id = any(array(
        (SELECT run.id
        FROM chamvi_runs AS run
        WHERE run.id = $1::TEXT AND run.awaited AND (run.status IN ('completed', 'failed', 'cancelled')) IS
            true))) AND chamvi_run_waits.pending
  RETURNING chamvi_run_waits.waiter_id, chamvi_run_waits.wait_id)
UPDATE chamvi_runs
SET status=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN 'interrupted'
        ELSE chamvi_runs.status END, updated_at=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN $2::timestamptz
        ELSE chamvi_runs.updated_at END, available_at=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN NULL ELSE
        chamvi_runs.available_at END, waits_left=(chamvi_runs.waits_left -
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id))
WHERE chamvi_runs.id = any(array(
      (SELECT settled.waiter_id
      FROM settled))) AND (chamvi_runs.status = 'waiting' AND
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id) > 0) IS true;

WITH lines AS
  (SELECT wanted.agent, wanted.concurrency_key, first.id AS first_id, best.id AS best_id, first.queued AND
      (NOT best.queued OR best.arrival < first.arrival) AS outranked,
    (SELECT true
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        IS NOT NULL
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) IS NULL AS is_empty
  FROM
    (SELECT line.agent, line.concurrency_key
    FROM
      (SELECT run.agent, run.concurrency_key
      FROM chamvi_runs AS run
      WHERE run.id = $1::TEXT LIMIT ALL OFFSET 0) AS line
    WHERE line.concurrency_key IS NOT NULL
    ORDER BY line.agent, line.concurrency_key LIMIT ALL OFFSET 0) AS wanted
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'first'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS first ON true
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'behind'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS best ON true
  WHERE
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key) = $2::BIGINT),
now_behind AS
  (UPDATE chamvi_runs
  SET key_place='behind'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.first_id
        FROM lines
        WHERE lines.outranked))) AND (chamvi_runs.status = 'queued') IS true
  RETURNING chamvi_runs.id),
now_first AS
  (UPDATE chamvi_runs
  SET key_place='first'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.best_id
        FROM lines
        WHERE lines.first_id IS NULL OR lines.first_id = any(array(
              (SELECT now_behind.id
              FROM now_behind))))))
  RETURNING chamvi_runs.id)
DELETE FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
      (SELECT
        (SELECT line.ctid
        FROM chamvi_key_lines AS line
        WHERE line.agent = lines.agent AND line.concurrency_key = lines.concurrency_key) AS anon_2
      FROM lines
      WHERE lines.is_empty)));

-- queue.pause

WITH changed AS
  (UPDATE chamvi_runs
  SET status=$1::TEXT, waiting=$2::JSON, claim_owner=$3::TEXT, claim_expires_at=$4::timestamptz,
      updated_at=$5::timestamptz, available_at=$6::timestamptz, answer=$7::JSON, attempts=$8::INTEGER,
      approval_id=$9::TEXT, wait_artifact_ids=$10::TEXT[], option_digests=$11::BYTEA[], claim_floor=CASE WHEN
      (chamvi_runs.claim_floor - $12::timestamptz >= $4::timestamptz - chamvi_runs.claim_floor) THEN
      chamvi_runs.claim_floor ELSE $4::timestamptz END, claim_lapsed=false
  WHERE chamvi_runs.id = $13::TEXT AND (chamvi_runs.status IN ('running')) IS true AND
      (chamvi_runs.claim_owner = $14::TEXT) IS true AND (chamvi_runs.cancel_requested IS NOT true) IS true
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims)
SELECT changed.id, changed.agent, changed.status, CASE WHEN (pg_column_size(changed.trigger) > 24000 OR
    octet_length(json_send(changed.trigger)) > 24000) THEN ''::bytea ELSE json_send(changed.trigger) END AS
    trigger, changed.concurrency_key, changed.thread, CASE WHEN (pg_column_size(changed.output) > 24000 OR
    octet_length(json_send(changed.output)) > 24000) THEN ''::bytea ELSE json_send(changed.output) END AS
    output, CASE WHEN (pg_column_size(changed.error) > 24000 OR octet_length(json_send(changed.error)) >
    24000) THEN ''::bytea ELSE json_send(changed.error) END AS error, json_send(changed.usage) AS usage, CASE
    WHEN (pg_column_size(changed.waiting) > 24000 OR octet_length(json_send(changed.waiting)) > 24000) THEN
    ''::bytea ELSE json_send(changed.waiting) END AS waiting, CASE WHEN (pg_column_size(changed.taint) > 24000
    OR octet_length(json_send(changed.taint)) > 24000) THEN ''::bytea ELSE json_send(changed.taint) END AS
    taint, changed.claim_owner, timezone('UTC', changed.claim_expires_at) AS claim_expires_at,
    changed.cancel_requested, timezone('UTC', changed.created_at) AS created_at, timezone('UTC',
    changed.updated_at) AS updated_at, timezone('UTC', changed.started_at) AS started_at, timezone('UTC',
    changed.finished_at) AS finished_at, changed.conversation_scope_id, changed.conversation_generation,
    changed.conversation_agent, changed.conversation_channel, changed.conversation_account,
    changed.conversation_chat, changed.conversation_audience, CASE WHEN
    (octet_length(changed.conversation_text) > 24000) THEN NULL ELSE changed.conversation_text END AS
    conversation_text, timezone('UTC', changed.available_at) AS available_at, CASE WHEN
    (pg_column_size(changed.answer) > 24000 OR octet_length(json_send(changed.answer)) > 24000) THEN ''::bytea
    ELSE json_send(changed.answer) END AS answer, changed.attempts, changed.approval_id, changed.priority,
    CASE WHEN (pg_column_size(changed.labels) > 24000 OR octet_length(json_send(changed.labels)) > 24000) THEN
    ''::bytea ELSE json_send(changed.labels) END AS labels, changed.claim_lapsed, changed.awaited,
    changed.retries, changed.lost_claims
FROM changed;

-- queue.resume

WITH changed AS
  (UPDATE chamvi_runs
  SET status=$1::TEXT, updated_at=$2::timestamptz, available_at=$3::timestamptz, answer=$4::JSON
  WHERE chamvi_runs.id = $5::TEXT AND (chamvi_runs.status IN ('waiting')) IS true AND (chamvi_runs.approval_id
      = $6::TEXT) IS true AND (chamvi_runs.available_at IS NULL OR chamvi_runs.available_at > $7::timestamptz)
      IS true AND (chamvi_runs.option_digests IS NULL OR (chamvi_runs.option_digests @> $8::BYTEA[])) IS true
  RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, chamvi_runs.trigger,
      chamvi_runs.concurrency_key, chamvi_runs.thread, chamvi_runs.output, chamvi_runs.error,
      chamvi_runs.usage, chamvi_runs.waiting, chamvi_runs.taint, chamvi_runs.claim_owner,
      chamvi_runs.claim_expires_at, chamvi_runs.cancel_requested, chamvi_runs.created_at,
      chamvi_runs.updated_at, chamvi_runs.started_at, chamvi_runs.finished_at,
      chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
      chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
      chamvi_runs.conversation_audience, chamvi_runs.conversation_text, chamvi_runs.available_at,
      chamvi_runs.answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
      chamvi_runs.labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries,
      chamvi_runs.lost_claims)
SELECT changed.id, changed.agent, changed.status, CASE WHEN (pg_column_size(changed.trigger) > 24000 OR
    octet_length(json_send(changed.trigger)) > 24000) THEN ''::bytea ELSE json_send(changed.trigger) END AS
    trigger, changed.concurrency_key, changed.thread, CASE WHEN (pg_column_size(changed.output) > 24000 OR
    octet_length(json_send(changed.output)) > 24000) THEN ''::bytea ELSE json_send(changed.output) END AS
    output, CASE WHEN (pg_column_size(changed.error) > 24000 OR octet_length(json_send(changed.error)) >
    24000) THEN ''::bytea ELSE json_send(changed.error) END AS error, json_send(changed.usage) AS usage, CASE
    WHEN (pg_column_size(changed.waiting) > 24000 OR octet_length(json_send(changed.waiting)) > 24000) THEN
    ''::bytea ELSE json_send(changed.waiting) END AS waiting, CASE WHEN (pg_column_size(changed.taint) > 24000
    OR octet_length(json_send(changed.taint)) > 24000) THEN ''::bytea ELSE json_send(changed.taint) END AS
    taint, changed.claim_owner, timezone('UTC', changed.claim_expires_at) AS claim_expires_at,
    changed.cancel_requested, timezone('UTC', changed.created_at) AS created_at, timezone('UTC',
    changed.updated_at) AS updated_at, timezone('UTC', changed.started_at) AS started_at, timezone('UTC',
    changed.finished_at) AS finished_at, changed.conversation_scope_id, changed.conversation_generation,
    changed.conversation_agent, changed.conversation_channel, changed.conversation_account,
    changed.conversation_chat, changed.conversation_audience, CASE WHEN
    (octet_length(changed.conversation_text) > 24000) THEN NULL ELSE changed.conversation_text END AS
    conversation_text, timezone('UTC', changed.available_at) AS available_at, CASE WHEN
    (pg_column_size(changed.answer) > 24000 OR octet_length(json_send(changed.answer)) > 24000) THEN ''::bytea
    ELSE json_send(changed.answer) END AS answer, changed.attempts, changed.approval_id, changed.priority,
    CASE WHEN (pg_column_size(changed.labels) > 24000 OR octet_length(json_send(changed.labels)) > 24000) THEN
    ''::bytea ELSE json_send(changed.labels) END AS labels, changed.claim_lapsed, changed.awaited,
    changed.retries, changed.lost_claims
FROM changed;

-- queue.cancel, of a run with no children

INSERT INTO chamvi_key_lines (agent, concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT
FROM
  (SELECT line.agent, line.concurrency_key
  FROM
    (SELECT DISTINCT anon_2.agent, anon_2.concurrency_key
    FROM unnest($2::TEXT[]) AS anon_3(value)
    JOIN LATERAL
      (SELECT run.agent, run.concurrency_key
      FROM chamvi_runs AS run
      WHERE run.id = anon_3.value LIMIT 1) AS anon_2 ON true LIMIT ALL OFFSET 0) AS line
  WHERE line.concurrency_key IS NOT NULL
  ORDER BY line.agent, line.concurrency_key LIMIT ALL OFFSET 0) AS wanted
WHERE
  (SELECT true
  FROM chamvi_key_lines AS line
  WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key FOR NO KEY UPDATE) IS NOT
      false
ON CONFLICT (agent, concurrency_key) DO UPDATE
SET locked_by = excluded.locked_by;

SELECT anon_1.id, anon_1.status
FROM unnest($1::TEXT[]) AS anon_2(value)
JOIN LATERAL
  (SELECT chamvi_runs.id, chamvi_runs.status
  FROM chamvi_runs
  WHERE chamvi_runs.id = anon_2.value LIMIT 1 FOR UPDATE) AS anon_1 ON true;

UPDATE chamvi_runs
SET cancel_requested=$1::BOOLEAN, updated_at=$2::timestamptz
WHERE chamvi_runs.id = any($3::TEXT[]) AND (chamvi_runs.status IN ('running')) IS true AND
    (chamvi_runs.claim_expires_at > $4::timestamptz) IS true AND (chamvi_runs.concurrency_key IS NULL OR
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = chamvi_runs.agent AND line.concurrency_key = chamvi_runs.concurrency_key) = $5::BIGINT)
        AND
  (SELECT true
  FROM chamvi_runs AS child
  WHERE child.parent_id = $6::TEXT AND child.is_child LIMIT 1) IS NULL;

UPDATE chamvi_runs
SET status=$1::TEXT, output=$2::JSON, error=$3::JSON, waiting=$4::JSON, claim_owner=$5::TEXT,
    claim_expires_at=$6::timestamptz, updated_at=$7::timestamptz, finished_at=$8::timestamptz,
    available_at=$9::timestamptz, answer=$10::JSON, approval_id=$11::TEXT, wait_artifact_ids=$12::TEXT[],
    option_digests=$13::BYTEA[], key_place=CASE WHEN (chamvi_runs.concurrency_key IS NULL OR $1::TEXT IN
    ('completed', 'failed', 'cancelled')) THEN NULL WHEN ($1::TEXT != 'queued' AND chamvi_runs.key_place =
    'first' AND chamvi_runs.agent = chamvi_runs.agent AND chamvi_runs.concurrency_key =
    chamvi_runs.concurrency_key) THEN 'first' WHEN ($1::TEXT = 'queued' AND $9::timestamptz >
    $14::timestamptz) THEN 'later' ELSE 'behind' END, claim_floor=CASE WHEN (chamvi_runs.claim_floor -
    $14::timestamptz >= $6::timestamptz - chamvi_runs.claim_floor) THEN chamvi_runs.claim_floor ELSE
    $6::timestamptz END, claim_lapsed=false
WHERE chamvi_runs.id = any($15::TEXT[]) AND (chamvi_runs.status IN ('queued', 'running', 'waiting',
    'interrupted')) IS true AND (chamvi_runs.status != 'running' OR chamvi_runs.claim_expires_at IS NULL OR
    chamvi_runs.claim_expires_at <= $16::timestamptz) IS true AND (chamvi_runs.concurrency_key IS NULL OR
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = chamvi_runs.agent AND line.concurrency_key = chamvi_runs.concurrency_key) =
        $17::BIGINT) AND
  (SELECT true
  FROM chamvi_runs AS child
  WHERE child.parent_id = $18::TEXT AND child.is_child LIMIT 1) IS NULL;

WITH settled AS
  (UPDATE chamvi_run_waits
  SET pending=false
  WHERE chamvi_run_waits.awaited_id = any(array(
        (SELECT run.id
        FROM chamvi_runs AS run
        WHERE run.id = any($1::TEXT[]) AND run.awaited AND (run.status IN ('completed', 'failed',
            'cancelled')) IS true))) AND chamvi_run_waits.pending
  RETURNING chamvi_run_waits.waiter_id, chamvi_run_waits.wait_id)
UPDATE chamvi_runs
SET status=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN 'interrupted'
        ELSE chamvi_runs.status END, updated_at=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN $2::timestamptz
        ELSE chamvi_runs.updated_at END, available_at=CASE WHEN (chamvi_runs.waits_left =
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id)) THEN NULL ELSE
        chamvi_runs.available_at END, waits_left=(chamvi_runs.waits_left -
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id))
WHERE chamvi_runs.id = any(array(
      (SELECT settled.waiter_id
      FROM settled))) AND (chamvi_runs.status = 'waiting' AND
    (SELECT count(*) AS count_1
    FROM settled
    WHERE settled.waiter_id = chamvi_runs.id AND settled.wait_id = chamvi_runs.wait_id) > 0) IS true;

SELECT chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status, CASE WHEN (pg_column_size(chamvi_runs.trigger) >
    24000 OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea ELSE
    json_send(chamvi_runs.trigger) END AS trigger, chamvi_runs.concurrency_key, chamvi_runs.thread, CASE WHEN
    (pg_column_size(chamvi_runs.output) > 24000 OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN
    ''::bytea ELSE json_send(chamvi_runs.output) END AS output, CASE WHEN (pg_column_size(chamvi_runs.error) >
    24000 OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea ELSE
    json_send(chamvi_runs.error) END AS error, json_send(chamvi_runs.usage) AS usage, CASE WHEN
    (pg_column_size(chamvi_runs.waiting) > 24000 OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN
    ''::bytea ELSE json_send(chamvi_runs.waiting) END AS waiting, CASE WHEN (pg_column_size(chamvi_runs.taint)
    > 24000 OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea ELSE
    json_send(chamvi_runs.taint) END AS taint, chamvi_runs.claim_owner, timezone('UTC',
    chamvi_runs.claim_expires_at) AS claim_expires_at, chamvi_runs.cancel_requested, timezone('UTC',
    chamvi_runs.created_at) AS created_at, timezone('UTC', chamvi_runs.updated_at) AS updated_at,
    timezone('UTC', chamvi_runs.started_at) AS started_at, timezone('UTC', chamvi_runs.finished_at) AS
    finished_at, chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation,
    chamvi_runs.conversation_agent, chamvi_runs.conversation_channel, chamvi_runs.conversation_account,
    chamvi_runs.conversation_chat, chamvi_runs.conversation_audience, CASE WHEN
    (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL ELSE chamvi_runs.conversation_text END AS
    conversation_text, timezone('UTC', chamvi_runs.available_at) AS available_at, CASE WHEN
    (pg_column_size(chamvi_runs.answer) > 24000 OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN
    ''::bytea ELSE json_send(chamvi_runs.answer) END AS answer, chamvi_runs.attempts, chamvi_runs.approval_id,
    chamvi_runs.priority, CASE WHEN (pg_column_size(chamvi_runs.labels) > 24000 OR
    octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.labels) END
    AS labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited, chamvi_runs.retries, chamvi_runs.lost_claims,
  (SELECT true
  FROM chamvi_runs AS child
  WHERE child.parent_id = $1::TEXT AND child.is_child LIMIT 1) IS NOT NULL OR NOT (chamvi_runs.concurrency_key
      IS NULL OR
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = chamvi_runs.agent AND line.concurrency_key = chamvi_runs.concurrency_key) = $2::BIGINT)
        AS needs_more
FROM chamvi_runs
WHERE chamvi_runs.id = $1::TEXT;

WITH lines AS
  (SELECT wanted.agent, wanted.concurrency_key, first.id AS first_id, best.id AS best_id, first.queued AND
      (NOT best.queued OR best.arrival < first.arrival) AS outranked,
    (SELECT true
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        IS NOT NULL
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) IS NULL AS is_empty
  FROM
    (SELECT line.agent, line.concurrency_key
    FROM
      (SELECT DISTINCT anon_2.agent, anon_2.concurrency_key
      FROM unnest($1::TEXT[]) AS anon_3(value)
      JOIN LATERAL
        (SELECT run.agent, run.concurrency_key
        FROM chamvi_runs AS run
        WHERE run.id = anon_3.value LIMIT 1) AS anon_2 ON true LIMIT ALL OFFSET 0) AS line
    WHERE line.concurrency_key IS NOT NULL
    ORDER BY line.agent, line.concurrency_key LIMIT ALL OFFSET 0) AS wanted
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'first'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS first ON true
  LEFT OUTER JOIN LATERAL
    (SELECT member.id, member.status = 'queued' AS queued, member.arrival
    FROM chamvi_runs AS member
    WHERE member.agent = wanted.agent AND member.concurrency_key = wanted.concurrency_key AND member.key_place
        = 'behind'
    ORDER BY member.key_place, member.status = 'queued', member.arrival LIMIT 1) AS best ON true
  WHERE
    (SELECT line.locked_by
    FROM chamvi_key_lines AS line
    WHERE line.agent = wanted.agent AND line.concurrency_key = wanted.concurrency_key) = $2::BIGINT),
now_behind AS
  (UPDATE chamvi_runs
  SET key_place='behind'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.first_id
        FROM lines
        WHERE lines.outranked))) AND (chamvi_runs.status = 'queued') IS true
  RETURNING chamvi_runs.id),
now_first AS
  (UPDATE chamvi_runs
  SET key_place='first'
  WHERE chamvi_runs.id = any(array(
        (SELECT lines.best_id
        FROM lines
        WHERE lines.first_id IS NULL OR lines.first_id = any(array(
              (SELECT now_behind.id
              FROM now_behind))))))
  RETURNING chamvi_runs.id)
DELETE FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
      (SELECT
        (SELECT line.ctid
        FROM chamvi_key_lines AS line
        WHERE line.agent = lines.agent AND line.concurrency_key = lines.concurrency_key) AS anon_4
      FROM lines
      WHERE lines.is_empty)));

-- queue.submit_many, with idempotency keys

WITH claimed AS
  (INSERT INTO chamvi_idempotency_keys (digest, scope, key, run_id, expires_at)
  SELECT given.digest, $1::TEXT, given.key, given.run_id, $2::timestamptz
  FROM unnest($3::BYTEA[], $4::TEXT[], $5::TEXT[]) AS given(digest, key, run_id)
  ORDER BY given.digest
  ON CONFLICT (digest) DO UPDATE
  SET scope = excluded.scope, key = excluded.key, run_id = excluded.run_id, expires_at = excluded.expires_at
  WHERE chamvi_idempotency_keys.expires_at <= $6::timestamptz)
SELECT true;

WITH runs AS
  (SELECT given.id, given.trigger, coalesce(
      (SELECT chamvi_idempotency_keys.run_id
      FROM chamvi_idempotency_keys
      WHERE chamvi_idempotency_keys.digest = given.digest), given.id) AS run_id
  FROM unnest($1::TEXT[], $2::JSON[], $3::BYTEA[]) AS given(id, trigger, digest)),
inserted AS
  (INSERT INTO chamvi_runs (id, agent, status, trigger, parent_id, is_child, attachment_ids, usage,
      created_at, updated_at, concurrency_key, thread, output, error, waiting, approval_id, wait_artifact_ids,
      option_digests, taint, claim_owner, claim_expires_at, cancel_requested, conversation_scope_id,
      conversation_generation, conversation_agent, conversation_channel, conversation_account,
      conversation_chat, conversation_audience, conversation_text, started_at, finished_at, available_at,
      answer, attempts, priority, labels, label_digests, ready_at, key_place, claim_floor)
  SELECT runs.id, $4::TEXT, $5::TEXT, runs.trigger, $6::TEXT, $7::BOOLEAN, $8::TEXT[], $9::JSON,
      $10::timestamptz, $11::timestamptz, $12::TEXT, $13::TEXT, $14::JSON, $15::JSON, $16::JSON, $17::TEXT,
      $18::TEXT[], $19::BYTEA[], $20::JSON, $21::TEXT, $22::timestamptz, $23::BOOLEAN, $24::TEXT,
      $25::INTEGER, $26::TEXT, $27::TEXT, $28::TEXT, $29::TEXT, $30::TEXT, $31::TEXT, $32::timestamptz,
      $33::timestamptz, $34::timestamptz, $35::JSON, $36::INTEGER, $37::SMALLINT, $38::JSON, $39::BYTEA[],
      $40::timestamptz, $41::TEXT, $42::timestamptz
  FROM runs
  WHERE runs.id = runs.run_id)
SELECT runs.id, runs.run_id
FROM runs
WHERE runs.id != runs.run_id;
