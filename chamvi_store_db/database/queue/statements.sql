-- The queue's statements as the server gets them, in their usual shapes. Nothing runs this file.
-- A test keeps it current: CHAMVI_RENDER=1 make test ARGS="-k rendered"

-- queue.submit, with an idempotency key

/* chamvi queue.submit */ WITH live AS MATERIALIZED
  (SELECT chamvi_idempotency_keys.run_id AS run_id
   FROM chamvi_idempotency_keys
   WHERE chamvi_idempotency_keys.digest = $1::BYTEA
     AND (chamvi_idempotency_keys.expires_at > $2::TIMESTAMP WITH TIME ZONE) IS true), stored AS MATERIALIZED
  (SELECT chamvi_runs.id AS id
   FROM chamvi_runs
   WHERE chamvi_runs.id = $3::TEXT), won AS
  (INSERT INTO chamvi_idempotency_keys (digest,
                  scope, key, run_id, expires_at) SELECT $1::BYTEA AS anon_42, $4::TEXT AS anon_43,
                                                         $5::TEXT AS anon_44, $6::TEXT AS anon_45,
                                                         $7::TIMESTAMP WITH TIME ZONE AS anon_46
   WHERE NOT (EXISTS
                (SELECT live.run_id
                 FROM live))
     AND NOT (EXISTS
                (SELECT stored.id
                 FROM stored)) ON CONFLICT (digest) DO
     UPDATE
     SET scope = excluded.scope, key = excluded.key, run_id = excluded.run_id,
                                       expires_at = excluded.expires_at WHERE chamvi_idempotency_keys.expires_at <= $2::TIMESTAMP WITH TIME ZONE RETURNING chamvi_idempotency_keys.run_id),
                                     inserted AS
  (INSERT INTO chamvi_runs (id,
                  agent, status, trigger, parent_id, is_child, attachment_ids, usage,
                  created_at, updated_at, concurrency_key, thread, output, error, waiting,
                  approval_id, wait_artifact_ids, option_digests, taint, claim_owner,
                  claim_expires_at, cancel_requested, conversation_scope_id, conversation_generation,
                  conversation_agent, conversation_channel, conversation_account, conversation_chat,
                  conversation_audience, conversation_text, started_at, finished_at, available_at, answer,
                  attempts, priority, labels, label_digests, ready_at, key_place, claim_floor) SELECT $3::TEXT AS anon_1,
                                                                                                      $8::TEXT AS anon_2,
                                                                                                      $9::TEXT AS anon_3,
                                                                                                      $10::JSON AS anon_4,
                                                                                                      $11::TEXT AS anon_5,
                                                                                                      $12::BOOLEAN AS anon_6,
                                                                                                      $13::TEXT[] AS anon_7,
                                                                                                      $14::JSON AS anon_8,
                                                                                                      $15::TIMESTAMP WITH TIME ZONE AS anon_9,
                                                                                                                                       $16::TIMESTAMP WITH TIME ZONE AS anon_10,
                                                                                                                                                                        $17::TEXT AS anon_11,
                                                                                                                                                                        $18::TEXT AS anon_12,
                                                                                                                                                                        $19::JSON AS anon_13,
                                                                                                                                                                        $20::JSON AS anon_14,
                                                                                                                                                                        $21::JSON AS anon_15,
                                                                                                                                                                        $22::TEXT AS anon_16,
                                                                                                                                                                        $23::TEXT[] AS anon_17,
                                                                                                                                                                        $24::BYTEA[] AS anon_18,
                                                                                                                                                                        $25::JSON AS anon_19,
                                                                                                                                                                        $26::TEXT AS anon_20,
                                                                                                                                                                        $27::TIMESTAMP WITH TIME ZONE AS anon_21,
                                                                                                                                                                                                         $28::BOOLEAN AS anon_22,
                                                                                                                                                                                                         $29::TEXT AS anon_23,
                                                                                                                                                                                                         $30::INTEGER AS anon_24,
                                                                                                                                                                                                         $31::TEXT AS anon_25,
                                                                                                                                                                                                         $32::TEXT AS anon_26,
                                                                                                                                                                                                         $33::TEXT AS anon_27,
                                                                                                                                                                                                         $34::TEXT AS anon_28,
                                                                                                                                                                                                         $35::TEXT AS anon_29,
                                                                                                                                                                                                         $36::TEXT AS anon_30,
                                                                                                                                                                                                         $37::TIMESTAMP WITH TIME ZONE AS anon_31,
                                                                                                                                                                                                                                          $38::TIMESTAMP WITH TIME ZONE AS anon_32,
                                                                                                                                                                                                                                                                           $39::TIMESTAMP WITH TIME ZONE AS anon_33,
                                                                                                                                                                                                                                                                                                            $40::JSON AS anon_34,
                                                                                                                                                                                                                                                                                                            $41::INTEGER AS anon_35,
                                                                                                                                                                                                                                                                                                            $42::SMALLINT AS anon_36,
                                                                                                                                                                                                                                                                                                            $43::JSON AS anon_37,
                                                                                                                                                                                                                                                                                                            $44::BYTEA[] AS anon_38,
                                                                                                                                                                                                                                                                                                            $45::TIMESTAMP WITH TIME ZONE AS anon_39,
                                                                                                                                                                                                                                                                                                                                             $46::TEXT AS anon_40,
                                                                                                                                                                                                                                                                                                                                             $47::TIMESTAMP WITH TIME ZONE AS anon_41
   WHERE EXISTS
       (SELECT won.run_id
        FROM won) RETURNING chamvi_runs.id)
SELECT true AS created, inserted.id AS run_id
FROM inserted
UNION ALL
SELECT false AS anon_47, live.run_id
FROM live
UNION ALL
SELECT false AS anon_47, stored.id
FROM stored
WHERE NOT (EXISTS
             (SELECT live.run_id
              FROM live));

-- queue.claim_next, for given agents

/* chamvi queue.claim_next */ WITH RECURSIVE lanes(agent,
                                               priority, timed, due_at, arrival) AS
  (SELECT first.agent AS agent, first.priority AS priority, first.timed AS timed, first.due_at AS due_at,
          first.arrival AS arrival
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_2) AS TEXT[])) AS agent(name)
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = agent.name
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS first ON true
   UNION ALL SELECT following.agent AS agent, following.priority AS priority, following.timed AS timed,
                    following.due_at AS due_at, following.arrival AS arrival
   FROM lanes
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = lanes.agent
        AND (run.priority, run.timed) > (lanes.priority, lanes.timed)
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS following ON true),
                                             met AS
  (SELECT
     (SELECT true AS anon_1
      FROM lanes
      WHERE
          (SELECT true AS anon_1
           FROM chamvi_agent_limits
           WHERE chamvi_agent_limits.agent = lanes.agent
           LIMIT 1) IS NOT NULL
      LIMIT 1) IS NOT NULL AS met_limit,
     (SELECT true AS anon_1
      FROM chamvi_runs AS later
      WHERE later.key_place = 'later'
        AND later.available_at <= $2::TIMESTAMP WITH TIME ZONE
      ORDER BY later.available_at
      LIMIT 1) IS NOT NULL AS met_later), taken AS MATERIALIZED
  (SELECT oldest.id AS id, oldest.agent AS agent, oldest.priority AS priority, oldest.timed AS timed,
          oldest.due_at AS due_at, oldest.arrival AS arrival
   FROM
     (SELECT DISTINCT lanes.priority AS priority
      FROM lanes
      WHERE NOT lanes.timed
        OR lanes.due_at <= $2::TIMESTAMP WITH TIME ZONE
      ORDER BY lanes.priority DESC) AS level
   JOIN LATERAL
     (SELECT front.id AS id, front.agent AS agent, front.priority AS priority, front.timed AS timed,
             front.due_at AS due_at, front.arrival AS arrival
      FROM lanes
      JOIN LATERAL
        (SELECT run.id AS id, run.agent AS agent, run.priority AS priority, run.timed AS timed,
                run.due_at AS due_at, run.arrival AS arrival
         FROM chamvi_runs AS run
         WHERE run.agent = lanes.agent
           AND run.priority = lanes.priority
           AND run.timed = lanes.timed
           AND run.due_at IS NOT NULL
           AND (run.due_at, run.arrival) >= (lanes.due_at, lanes.arrival)
           AND run.due_at <= CASE WHEN lanes.timed THEN $2::TIMESTAMP WITH TIME ZONE ELSE 'infinity'
                             END
           AND (run.claim_expires_at IS NULL
                OR run.claim_expires_at <= $2::TIMESTAMP WITH TIME ZONE)
         ORDER BY run.due_at, run.arrival
         LIMIT $3::BIGINT
         FOR NO KEY UPDATE SKIP LOCKED) AS front ON true
      WHERE (NOT lanes.timed
             OR lanes.due_at <= $2::TIMESTAMP WITH TIME ZONE)
        AND lanes.priority = level.priority
      ORDER BY front.due_at, front.arrival
      LIMIT $3::BIGINT) AS oldest ON true
   WHERE NOT
       (SELECT met.met_later
        OR met.met_limit AS anon_3
        FROM met)
   LIMIT $3::BIGINT), share AS
  (SELECT FLOOR(24000 / greatest(
                                   (SELECT count(*) AS count_1
                                    FROM taken), 1)) AS bytes), claimed AS
  (UPDATE chamvi_runs
   SET status='running', claim_owner=($4::TEXT || CAST(chamvi_runs.arrival AS TEXT)),
       claim_expires_at=$5::TIMESTAMP WITH TIME ZONE, updated_at=$2::TIMESTAMP WITH TIME ZONE,
                                                                                         started_at=coalesce(chamvi_runs.started_at,

                                                                                                      $2::TIMESTAMP WITH TIME ZONE),
                                                                                         available_at=NULL,
                                                                                         attempts=(least(chamvi_runs.attempts,

                                                                                                     2147483646) + 1),
                                                                                         claim_floor=$5::TIMESTAMP WITH TIME ZONE,
                                                                                                                             claim_lapsed=false,
                                                                                                                                          wait_id=NULL
   WHERE chamvi_runs.id = any(array(
                                      (SELECT taken.id
                                       FROM taken))) RETURNING chamvi_runs.id, chamvi_runs.agent,
                                                               chamvi_runs.status,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.trigger) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.trigger)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.trigger)
                                                               END AS trigger,
                                                               chamvi_runs.concurrency_key, chamvi_runs.thread,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.output) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.output)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.output)
                                                               END AS output,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.error) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.error)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.error)
                                                               END AS error,
                                                               json_send(chamvi_runs.usage) AS usage,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.waiting) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.waiting)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.waiting)
                                                               END AS waiting,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.taint) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.taint)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.taint)
                                                               END AS taint,
                                                               chamvi_runs.claim_owner,
                                                               timezone('UTC',

                                                                 chamvi_runs.claim_expires_at) AS claim_expires_at,
                                                               chamvi_runs.cancel_requested,
                                                               timezone('UTC',

                                                                 chamvi_runs.created_at) AS created_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.updated_at) AS updated_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.started_at) AS started_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.finished_at) AS finished_at,
                                                               chamvi_runs.conversation_scope_id,
                                                               chamvi_runs.conversation_generation,
                                                               chamvi_runs.conversation_agent,
                                                               chamvi_runs.conversation_channel,
                                                               chamvi_runs.conversation_account,
                                                               chamvi_runs.conversation_chat,
                                                               chamvi_runs.conversation_audience,
                                                               CASE
                                                                   WHEN (octet_length(chamvi_runs.conversation_text) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN NULL
                                                                   ELSE chamvi_runs.conversation_text
                                                               END AS conversation_text,
                                                               timezone('UTC',

                                                                 chamvi_runs.available_at) AS available_at,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.answer) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.answer)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.answer)
                                                               END AS answer,
                                                               chamvi_runs.attempts,
                                                               chamvi_runs.approval_id,
                                                               chamvi_runs.priority,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.labels) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.labels)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.labels)
                                                               END AS labels,
                                                               chamvi_runs.claim_lapsed,
                                                               chamvi_runs.awaited)
SELECT met.met_limit, met.met_later, claimed.id, claimed.agent, claimed.status, claimed.trigger,
       claimed.concurrency_key, claimed.thread, claimed.output, claimed.error, claimed.usage,
       claimed.waiting, claimed.taint, claimed.claim_owner, claimed.claim_expires_at,
       claimed.cancel_requested, claimed.created_at, claimed.updated_at, claimed.started_at,
       claimed.finished_at, claimed.conversation_scope_id, claimed.conversation_generation,
       claimed.conversation_agent, claimed.conversation_channel, claimed.conversation_account,
       claimed.conversation_chat, claimed.conversation_audience, claimed.conversation_text,
       claimed.available_at, claimed.answer, claimed.attempts, claimed.approval_id, claimed.priority,
       claimed.labels, claimed.claim_lapsed, claimed.awaited, taken.timed,
       timezone('UTC', taken.due_at) AS due_at, taken.arrival
FROM met
LEFT OUTER JOIN (claimed
                 FULL OUTER JOIN taken ON claimed.id = taken.id) ON true;

-- queue.record_progress, as a heartbeat

/* chamvi queue.record_progress */
UPDATE chamvi_runs
SET claim_expires_at=$1::TIMESTAMP WITH TIME ZONE, updated_at=$2::TIMESTAMP WITH TIME ZONE,
                                                                                      claim_floor=CASE
                                                                                                      WHEN (chamvi_runs.claim_floor >= $3::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                      ELSE $1::TIMESTAMP WITH TIME ZONE
                                                                                                  END,
                                                                                                  claim_lapsed=false
WHERE chamvi_runs.id = $4::TEXT
  AND (chamvi_runs.status IN ('running')) IS true
  AND (chamvi_runs.claim_owner = $5::TEXT) IS true
  AND NOT ((chamvi_runs.claim_expires_at > $6::TIMESTAMP WITH TIME ZONE
            AND NOT chamvi_runs.claim_lapsed) IS NOT true
           AND
             (SELECT true AS anon_1
              FROM chamvi_agent_limits
              WHERE chamvi_agent_limits.agent = chamvi_runs.agent
              LIMIT 1) IS NOT NULL) RETURNING chamvi_runs.cancel_requested,
                                              timezone('UTC',
                                                chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a keyed step

/* chamvi queue.record_progress */ WITH run AS
  (SELECT false AS is_later
   FROM chamvi_runs
   WHERE chamvi_runs.id = $1::TEXT
     AND (chamvi_runs.status IN ('running')) IS true
     AND (chamvi_runs.claim_owner = $2::TEXT) IS true
     AND NOT ((chamvi_runs.claim_expires_at > $3::TIMESTAMP WITH TIME ZONE
               AND NOT chamvi_runs.claim_lapsed) IS NOT true
              AND
                (SELECT true AS anon_2
                 FROM chamvi_agent_limits
                 WHERE chamvi_agent_limits.agent = chamvi_runs.agent
                 LIMIT 1) IS NOT NULL)
     FOR NO KEY
     UPDATE),
                                        steps AS
  (INSERT INTO chamvi_steps (run_id,
                  step_index, kind, name, input, output, error, started_at, finished_at,
                  usage, key) SELECT $1::TEXT AS anon_1, step.step_index AS step_index,
                                     step.kind AS kind, step.name AS name, step.input AS input,
                                     step.output AS output, step.error AS error,
                                     step.started_at AS started_at, step.finished_at AS finished_at,
                                     step.usage AS usage, step.key AS key
   FROM (
         VALUES ($4::INTEGER, $5::TEXT, $6::TEXT, $7::JSON, $8::JSON, $9::JSON, $10::TIMESTAMP WITH TIME ZONE,
                                                                                                         $11::TIMESTAMP WITH TIME ZONE,
                                                                                                                                  $12::JSON,
                                                                                                                                  $13::TEXT)) AS step (step_index,

                                                                                                                                                    kind,
                                                                                                                                                    name,
                                                                                                                                                    input,
                                                                                                                                                    output,
                                                                                                                                                    error,
                                                                                                                                                    started_at,
                                                                                                                                                    finished_at,
                                                                                                                                                    usage,
                                                                                                                                                    key)
   WHERE EXISTS
       (SELECT run.is_later
        FROM run) ON CONFLICT DO NOTHING RETURNING chamvi_steps.key IS NOT NULL
   AND chamvi_steps.error IS NULL AS advances), outcome AS MATERIALIZED
  (SELECT run.is_later
   OR (EXISTS
         (SELECT steps.advances
          FROM steps
          WHERE steps.advances)) AS advanced, EXISTS
     (SELECT steps.advances
      FROM steps) AS is_news
   FROM run
   WHERE EXISTS
       (SELECT run.is_later
        FROM run))
UPDATE chamvi_runs
SET error=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.error
          END, waiting=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.waiting
                       END, claim_expires_at=$14::TIMESTAMP WITH TIME ZONE,
                                                                      updated_at=$15::TIMESTAMP WITH TIME ZONE,
                                                                                                          answer=CASE
                                                                                                                     WHEN outcome.advanced THEN NULL
                                                                                                                     ELSE chamvi_runs.answer
                                                                                                                 END,
                                                                                                                 attempts=CASE
                                                                                                                              WHEN outcome.advanced THEN 0
                                                                                                                              ELSE chamvi_runs.attempts
                                                                                                                          END,
                                                                                                                          approval_id=CASE
                                                                                                                                          WHEN outcome.advanced THEN NULL
                                                                                                                                          ELSE chamvi_runs.approval_id
                                                                                                                                      END,
                                                                                                                                      wait_artifact_ids=CASE
                                                                                                                                                            WHEN outcome.advanced THEN NULL
                                                                                                                                                            ELSE chamvi_runs.wait_artifact_ids
                                                                                                                                                        END,
                                                                                                                                                        option_digests=CASE
                                                                                                                                                                           WHEN outcome.advanced THEN NULL
                                                                                                                                                                           ELSE chamvi_runs.option_digests
                                                                                                                                                                       END,
                                                                                                                                                                       claim_floor=CASE
                                                                                                                                                                                       WHEN (chamvi_runs.claim_floor >= $16::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                                                                                                       ELSE $14::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                   END,
                                                                                                                                                                                   claim_lapsed=false
FROM outcome
WHERE chamvi_runs.id = $1::TEXT
  AND outcome.advanced IS NOT NULL RETURNING chamvi_runs.cancel_requested,
                                             timezone('UTC',
                                               chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a whole checkpoint

/* chamvi queue.record_progress */ WITH run AS
  (SELECT
     (SELECT true AS anon_13
      FROM chamvi_checkpoints
      WHERE chamvi_checkpoints.run_id = $1::TEXT
        AND chamvi_checkpoints.step_index >= $2::INTEGER
      LIMIT 1) IS NULL AS is_later
   FROM chamvi_runs
   WHERE chamvi_runs.id = $3::TEXT
     AND (chamvi_runs.status IN ('running')) IS true
     AND (chamvi_runs.claim_owner = $4::TEXT) IS true
     FOR NO KEY
     UPDATE),
                                        saved AS
  (INSERT INTO chamvi_checkpoints (run_id,
                  epoch, step_index, finish_reason, created_at, conversation_scope_id,
                  conversation_generation, message_count, size, digest) SELECT $1::TEXT AS anon_1,
                                                                               0 AS anon_4,
                                                                               $2::INTEGER AS anon_5,
                                                                               $5::TEXT AS anon_6,
                                                                               $6::TIMESTAMP WITH TIME ZONE AS anon_7,
                                                                                                               $7::TEXT AS anon_8,
                                                                                                               $8::INTEGER AS anon_9,
                                                                                                               $9::INTEGER AS anon_10,
                                                                                                               $10::INTEGER AS anon_11,
                                                                                                               $11::BYTEA AS anon_12
   WHERE EXISTS
       (SELECT run.is_later
        FROM run) ON CONFLICT (run_id) DO
     UPDATE
     SET step_index = excluded.step_index, finish_reason = excluded.finish_reason, created_at = excluded.created_at,
         conversation_scope_id = excluded.conversation_scope_id, conversation_generation = excluded.conversation_generation,
         epoch = (chamvi_checkpoints.epoch + 1), message_count = excluded.message_count, size = excluded.size,
                                                                                                digest = excluded.digest WHERE chamvi_checkpoints.step_index <= $2::INTEGER RETURNING chamvi_checkpoints.epoch),
                                        added AS
  (INSERT INTO chamvi_checkpoint_messages (run_id,
                  epoch, position, messages) SELECT $1::TEXT AS anon_1, saved.epoch AS epoch,
                                                    $12::INTEGER AS anon_2, $13::JSON AS anon_3
   FROM saved),
                                        dropped AS
  (DELETE
   FROM chamvi_checkpoint_messages
   WHERE chamvi_checkpoint_messages.run_id = $1::TEXT
     AND chamvi_checkpoint_messages.epoch <
       (SELECT saved.epoch
        FROM saved)), outcome AS MATERIALIZED
  (SELECT run.is_later AS advanced
   FROM run
   WHERE EXISTS
       (SELECT saved.epoch
        FROM saved))
UPDATE chamvi_runs
SET error=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.error
          END, waiting=CASE WHEN outcome.advanced THEN NULL ELSE chamvi_runs.waiting
                       END, updated_at=$14::TIMESTAMP WITH TIME ZONE, answer=CASE
                                                                                 WHEN outcome.advanced THEN NULL
                                                                                 ELSE chamvi_runs.answer
                                                                             END,
                                                                             attempts=CASE
                                                                                          WHEN outcome.advanced THEN 0
                                                                                          ELSE chamvi_runs.attempts
                                                                                      END,
                                                                                      approval_id=CASE
                                                                                                      WHEN outcome.advanced THEN NULL
                                                                                                      ELSE chamvi_runs.approval_id
                                                                                                  END,
                                                                                                  wait_artifact_ids=CASE
                                                                                                                        WHEN outcome.advanced THEN NULL
                                                                                                                        ELSE chamvi_runs.wait_artifact_ids
                                                                                                                    END,
                                                                                                                    option_digests=CASE
                                                                                                                                       WHEN outcome.advanced THEN NULL
                                                                                                                                       ELSE chamvi_runs.option_digests
                                                                                                                                   END
FROM outcome
WHERE chamvi_runs.id = $3::TEXT
  AND outcome.advanced IS NOT NULL RETURNING chamvi_runs.cancel_requested,
                                             timezone('UTC',
                                               chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.record_progress, with a step and new messages

/* chamvi queue.record_progress */ WITH run AS
  (SELECT false AS is_later
   FROM chamvi_runs
   WHERE chamvi_runs.id = $1::TEXT
     AND (chamvi_runs.status IN ('running')) IS true
     AND (chamvi_runs.claim_owner = $2::TEXT) IS true
     FOR NO KEY
     UPDATE),
                                        saved AS
  (UPDATE chamvi_checkpoints
   SET step_index=$3::INTEGER, finish_reason=$4::TEXT, created_at=$5::TIMESTAMP WITH TIME ZONE,
                                                                                          conversation_scope_id=$6::TEXT,
                                                                                          conversation_generation=$7::INTEGER,
                                                                                          message_count=$8::INTEGER,
                                                                                          size=$9::INTEGER,
                                                                                               digest=$10::BYTEA
   WHERE (EXISTS
            (SELECT run.is_later
             FROM run))
     AND chamvi_checkpoints.run_id = $11::TEXT
     AND chamvi_checkpoints.step_index = $12::INTEGER
     AND chamvi_checkpoints.digest = $13::BYTEA RETURNING chamvi_checkpoints.epoch),
                                        added AS
  (INSERT INTO chamvi_checkpoint_messages (run_id,
                  epoch, position, messages) SELECT $11::TEXT AS anon_1, saved.epoch AS epoch,
                                                    $14::INTEGER AS anon_2, $15::JSON AS anon_3
   FROM saved),
                                        steps AS
  (INSERT INTO chamvi_steps (run_id,
                  step_index, kind, name, input, output, error, started_at, finished_at,
                  usage, key) SELECT $1::TEXT AS anon_4, step.step_index AS step_index,
                                     step.kind AS kind, step.name AS name, step.input AS input,
                                     step.output AS output, step.error AS error,
                                     step.started_at AS started_at, step.finished_at AS finished_at,
                                     step.usage AS usage, step.key AS key
   FROM (
         VALUES ($16::INTEGER, $17::TEXT, $18::TEXT, $19::JSON, $20::JSON, $21::JSON, $22::TIMESTAMP WITH TIME ZONE,
                                                                                                               $23::TIMESTAMP WITH TIME ZONE,
                                                                                                                                        $24::JSON,
                                                                                                                                        $25::TEXT)) AS step (step_index,

                                                                                                                                                          kind,
                                                                                                                                                          name,
                                                                                                                                                          input,
                                                                                                                                                          output,
                                                                                                                                                          error,
                                                                                                                                                          started_at,
                                                                                                                                                          finished_at,
                                                                                                                                                          usage,
                                                                                                                                                          key)
   WHERE EXISTS
       (SELECT saved.epoch
        FROM saved)), outcome AS MATERIALIZED
  (SELECT run.is_later AS advanced
   FROM run
   WHERE EXISTS
       (SELECT saved.epoch
        FROM saved))
UPDATE chamvi_runs
SET error=$26::JSON, waiting=$27::JSON, updated_at=$28::TIMESTAMP WITH TIME ZONE,
                                                                            answer=$29::JSON,
                                                                            attempts=$30::INTEGER,
                                                                            approval_id=$31::TEXT,
                                                                            wait_artifact_ids=$32::TEXT[], option_digests=$33::BYTEA[]
FROM outcome
WHERE chamvi_runs.id = $1::TEXT
  AND outcome.advanced IS NOT NULL RETURNING chamvi_runs.cancel_requested,
                                             timezone('UTC',
                                               chamvi_runs.claim_expires_at) AS claim_expires_at;

-- queue.renew

/* chamvi queue.renew */ WITH claims AS
  (SELECT given.number AS number, locked.id AS id, locked.needs_room AS needs_room,
          seen.claim_expires_at AS claim_expires_at,
          coalesce(locked.cancel_requested, seen.cancel_requested) AS cancel_requested
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_1) AS TEXT[]), CAST(
                                                                       (SELECT $2::TEXT[] AS anon_2) AS TEXT[])) WITH
   ORDINALITY AS given(id, owner, number)
   JOIN LATERAL
     (SELECT run.id AS id, run.cancel_requested AS cancel_requested,
             run.claim_expires_at AS claim_expires_at, (run.claim_expires_at > $3::TIMESTAMP WITH TIME ZONE
                                                        AND NOT run.claim_lapsed) IS NOT true
      AND
        (SELECT true AS anon_3
         FROM chamvi_agent_limits
         WHERE chamvi_agent_limits.agent = run.agent
         LIMIT 1) IS NOT NULL AS needs_room
      FROM chamvi_runs AS run
      WHERE run.id = given.id
        AND (run.status = 'running') IS true
        AND run.claim_owner = given.owner
      LIMIT 1) AS seen ON true
   LEFT OUTER JOIN LATERAL
     (SELECT run.id AS id, run.cancel_requested AS cancel_requested,
             run.claim_expires_at AS claim_expires_at, (run.claim_expires_at > $3::TIMESTAMP WITH TIME ZONE
                                                        AND NOT run.claim_lapsed) IS NOT true
      AND
        (SELECT true AS anon_3
         FROM chamvi_agent_limits
         WHERE chamvi_agent_limits.agent = run.agent
         LIMIT 1) IS NOT NULL AS needs_room
      FROM chamvi_runs AS run
      WHERE run.id = given.id
        AND (run.status = 'running') IS true
        AND run.claim_owner = given.owner
        FOR NO KEY
        UPDATE OF run SKIP LOCKED) AS locked ON true),
                              renewed AS
  (UPDATE chamvi_runs
   SET claim_expires_at=$4::TIMESTAMP WITH TIME ZONE, updated_at=$5::TIMESTAMP WITH TIME ZONE,
                                                                                         claim_floor=CASE
                                                                                                         WHEN (chamvi_runs.claim_floor >= $6::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                         ELSE $4::TIMESTAMP WITH TIME ZONE
                                                                                                     END,
                                                                                                     claim_lapsed=false
   WHERE chamvi_runs.id = any(array(
                                      (SELECT claims.id
                                       FROM claims
                                       WHERE NOT claims.needs_room))))
SELECT array_agg(claims.number) AS fenced,
       array_agg(claims.number) FILTER (
                                        WHERE claims.cancel_requested) AS cancelled, array_agg(claims.number) FILTER (
                                                                                                                      WHERE claims.needs_room) AS needs_room,
       array_agg(claims.number) FILTER (
                                        WHERE claims.id IS NULL) AS locked,
       array_agg(timezone('UTC', claims.claim_expires_at)) FILTER (
                                                                   WHERE claims.id IS NULL) AS expiries
FROM claims;

-- queue.submit, of a child with a concurrency key

/* chamvi queue.submit */
INSERT INTO chamvi_key_lines (agent,
               concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT AS anon_1
FROM
  (SELECT $2::TEXT AS agent, $3::TEXT AS concurrency_key) AS wanted
WHERE
    (SELECT true AS anon_2
     FROM chamvi_key_lines AS line
     WHERE line.agent = wanted.agent
       AND line.concurrency_key = wanted.concurrency_key
       FOR NO KEY
       UPDATE) IS NOT false ON CONFLICT (agent, concurrency_key) DO
  UPDATE
  SET locked_by = $1::BIGINT;

/* chamvi queue.submit */ WITH parent AS
  (SELECT parent.status = 'cancelled'
   OR parent.cancel_requested AS stopped
   FROM chamvi_runs AS parent
   WHERE parent.id = $1::TEXT
     FOR KEY SHARE),
                               inserted AS
  (INSERT INTO chamvi_runs (id,
                  agent, status, trigger, parent_id, is_child, attachment_ids, usage,
                  created_at, updated_at, concurrency_key, thread, output, error, waiting,
                  approval_id, wait_artifact_ids, option_digests, taint, claim_owner,
                  claim_expires_at, cancel_requested, conversation_scope_id, conversation_generation,
                  conversation_agent, conversation_channel, conversation_account, conversation_chat,
                  conversation_audience, conversation_text, started_at, finished_at, available_at, answer,
                  attempts, priority, labels, label_digests, ready_at, key_place, claim_floor) SELECT $2::TEXT AS anon_1,
                                                                                                      $3::TEXT AS anon_2,
                                                                                                      CASE
                                                                                                          WHEN
                                                                                                                 (SELECT parent.stopped
                                                                                                                  FROM parent) THEN 'cancelled'
                                                                                                          ELSE $4::TEXT
                                                                                                      END AS anon_3,
                                                                                                      $5::JSON AS anon_4,
                                                                                                      $1::TEXT AS anon_5,
                                                                                                      $6::BOOLEAN AS anon_6,
                                                                                                      $7::TEXT[] AS anon_7,
                                                                                                      $8::JSON AS anon_8,
                                                                                                      $9::TIMESTAMP WITH TIME ZONE AS anon_9,
                                                                                                                                      $10::TIMESTAMP WITH TIME ZONE AS anon_10,
                                                                                                                                                                       $11::TEXT AS anon_11,
                                                                                                                                                                       $12::TEXT AS anon_12,
                                                                                                                                                                       $13::JSON AS anon_13,
                                                                                                                                                                       $14::JSON AS anon_14,
                                                                                                                                                                       $15::JSON AS anon_15,
                                                                                                                                                                       $16::TEXT AS anon_16,
                                                                                                                                                                       $17::TEXT[] AS anon_17,
                                                                                                                                                                       $18::BYTEA[] AS anon_18,
                                                                                                                                                                       $19::JSON AS anon_19,
                                                                                                                                                                       $20::TEXT AS anon_20,
                                                                                                                                                                       $21::TIMESTAMP WITH TIME ZONE AS anon_21,
                                                                                                                                                                                                        $22::BOOLEAN AS anon_22,
                                                                                                                                                                                                        $23::TEXT AS anon_23,
                                                                                                                                                                                                        $24::INTEGER AS anon_24,
                                                                                                                                                                                                        $25::TEXT AS anon_25,
                                                                                                                                                                                                        $26::TEXT AS anon_26,
                                                                                                                                                                                                        $27::TEXT AS anon_27,
                                                                                                                                                                                                        $28::TEXT AS anon_28,
                                                                                                                                                                                                        $29::TEXT AS anon_29,
                                                                                                                                                                                                        $30::TEXT AS anon_30,
                                                                                                                                                                                                        $31::TIMESTAMP WITH TIME ZONE AS anon_31,
                                                                                                                                                                                                                                         CASE
                                                                                                                                                                                                                                             WHEN
                                                                                                                                                                                                                                                    (SELECT parent.stopped
                                                                                                                                                                                                                                                     FROM parent) THEN $32::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                             ELSE $33::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                         END AS anon_32,
                                                                                                                                                                                                                                         CASE
                                                                                                                                                                                                                                             WHEN
                                                                                                                                                                                                                                                    (SELECT parent.stopped
                                                                                                                                                                                                                                                     FROM parent) THEN NULL
                                                                                                                                                                                                                                             ELSE $34::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                         END AS anon_33,
                                                                                                                                                                                                                                         $35::JSON AS anon_34,
                                                                                                                                                                                                                                         $36::INTEGER AS anon_35,
                                                                                                                                                                                                                                         $37::SMALLINT AS anon_36,
                                                                                                                                                                                                                                         $38::JSON AS anon_37,
                                                                                                                                                                                                                                         $39::BYTEA[] AS anon_38,
                                                                                                                                                                                                                                         $40::TIMESTAMP WITH TIME ZONE AS anon_39,
                                                                                                                                                                                                                                                                          CASE
                                                                                                                                                                                                                                                                              WHEN
                                                                                                                                                                                                                                                                                     (SELECT parent.stopped
                                                                                                                                                                                                                                                                                      FROM parent) THEN NULL
                                                                                                                                                                                                                                                                              ELSE
                                                                                                                                                                                                                                                                                     (SELECT CASE
                                                                                                                                                                                                                                                                                                 WHEN ($41::TEXT = 'behind'
                                                                                                                                                                                                                                                                                                       AND
                                                                                                                                                                                                                                                                                                         (SELECT true AS anon_42
                                                                                                                                                                                                                                                                                                          FROM chamvi_runs AS member
                                                                                                                                                                                                                                                                                                          WHERE member.agent = line.agent
                                                                                                                                                                                                                                                                                                            AND member.concurrency_key = line.concurrency_key
                                                                                                                                                                                                                                                                                                            AND member.key_place = 'first'
                                                                                                                                                                                                                                                                                                          ORDER BY member.key_place,
                                                                                                                                                                                                                                                                                                                   member.status = 'queued',
                                                                                                                                                                                                                                                                                                                   member.arrival
                                                                                                                                                                                                                                                                                                          LIMIT 1) IS NULL) THEN 'first'
                                                                                                                                                                                                                                                                                                 ELSE $41::TEXT
                                                                                                                                                                                                                                                                                             END AS anon_41
                                                                                                                                                                                                                                                                                      FROM
                                                                                                                                                                                                                                                                                        (SELECT $3::TEXT AS agent,
                                                                                                                                                                                                                                                                                                $11::TEXT AS concurrency_key) AS line)
                                                                                                                                                                                                                                                                          END AS anon_40,
                                                                                                                                                                                                                                                                          $42::TIMESTAMP WITH TIME ZONE AS anon_43 ON CONFLICT (id) DO NOTHING RETURNING chamvi_runs.id)
SELECT EXISTS
  (SELECT inserted.id
   FROM inserted) AS created, $2::TEXT AS run_id;

/* chamvi queue.submit */ WITH lines AS
  (SELECT wanted.agent AS agent, wanted.concurrency_key AS concurrency_key, first.id AS first_id,
          best.id AS best_id, first.queued
   AND (NOT best.queued
        OR best.arrival < first.arrival) AS outranked,
     (SELECT true AS anon_1
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place IS NOT NULL
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) IS NULL AS is_empty
   FROM
     (SELECT $1::TEXT AS agent, $2::TEXT AS concurrency_key) AS wanted
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'first'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS first ON true
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'behind'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS best ON true
   WHERE
       (SELECT line.locked_by
        FROM chamvi_key_lines AS line
        WHERE line.agent = wanted.agent
          AND line.concurrency_key = wanted.concurrency_key) = $3::BIGINT),
                               now_behind AS
  (UPDATE chamvi_runs
   SET key_place='behind'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.first_id
                                       FROM lines
                                       WHERE lines.outranked)))
     AND (chamvi_runs.status = 'queued') IS true RETURNING chamvi_runs.id),
                               now_first AS
  (UPDATE chamvi_runs
   SET key_place='first'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.best_id
                                       FROM lines
                                       WHERE lines.first_id IS NULL
                                         OR lines.first_id = any(array(
                                                                         (SELECT now_behind.id
                                                                          FROM now_behind)))))) RETURNING chamvi_runs.id)
DELETE
FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
                                          (SELECT
                                             (SELECT line.ctid
                                              FROM chamvi_key_lines AS line
                                              WHERE line.agent = lines.agent
                                                AND line.concurrency_key = lines.concurrency_key) AS anon_2
                                           FROM lines
                                           WHERE lines.is_empty)));

-- queue.pause_for

/* chamvi queue.pause_for */
UPDATE chamvi_runs
SET awaited=true
WHERE chamvi_runs.id = any(array(
                                   (SELECT named.id
                                    FROM
                                      (SELECT anon_1.id AS id,
                                   anon_1.agent AS agent,
                                   anon_1.concurrency_key AS concurrency_key
                                       FROM unnest(CAST(
                                                          (SELECT $1::TEXT[] AS anon_3) AS TEXT[])) AS anon_2(value)
                                       JOIN LATERAL
                                         (SELECT named.id AS id,
                                     named.agent AS agent,
                                     named.concurrency_key AS concurrency_key
                                          FROM chamvi_runs AS named
                                          WHERE (named.status IN ('queued',
                                                             'running', 'waiting',
                                                             'interrupted')) IS true
                                            AND named.id = anon_2.value
                                          LIMIT 1
                                          FOR NO KEY UPDATE) AS anon_1 ON true) AS named)));

/* chamvi queue.pause_for */ WITH pending AS MATERIALIZED
  (SELECT anon_3.id AS id, anon_3.agent AS agent, anon_3.concurrency_key AS concurrency_key
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_5) AS TEXT[])) AS anon_4(value)
   JOIN LATERAL
     (SELECT named.id AS id, named.agent AS agent, named.concurrency_key AS concurrency_key
      FROM chamvi_runs AS named
      WHERE (named.status IN ('queued', 'running', 'waiting', 'interrupted')) IS true
        AND named.awaited
        AND named.id = anon_4.value
      LIMIT 1
      FOR NO KEY UPDATE) AS anon_3 ON true), paused AS
  (UPDATE chamvi_runs
   SET status=CASE
                  WHEN (
                          (SELECT count(*) AS count_1
                           FROM pending) = 0) THEN 'interrupted' ELSE $2::TEXT
              END, waiting=$3::JSON, claim_owner=$4::TEXT,
              claim_expires_at=$5::TIMESTAMP WITH TIME ZONE, updated_at=$6::TIMESTAMP WITH TIME ZONE,
                                                                                                available_at=CASE
                                                                                                                 WHEN (
                                                                                                                         (SELECT count(*) AS count_1
                                                                                                                          FROM pending) = 0) THEN NULL
                                                                                                                 ELSE $7::TIMESTAMP WITH TIME ZONE
                                                                                                             END,
                                                                                                             answer=$8::JSON,
                                                                                                             attempts=$9::INTEGER,
                                                                                                             approval_id=$10::TEXT,
                                                                                                             wait_artifact_ids=$11::TEXT[], option_digests=$12::BYTEA[], claim_floor=CASE
                                                                                                                                                                                         WHEN (chamvi_runs.claim_floor >= $13::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                                                                                                         ELSE $5::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                     END,
                                                                                                                                                                                     claim_lapsed=false,
                                                                                                                                                                                                  wait_id=$14::BIGINT,
                                                                                                                                                                                                  waits_left=
     (SELECT count(*) AS count_1
      FROM pending)
   WHERE chamvi_runs.id = $15::TEXT
     AND (chamvi_runs.status IN ('running')) IS true
     AND (chamvi_runs.claim_owner = $16::TEXT) IS true
     AND (chamvi_runs.cancel_requested IS NOT true) IS true
     AND
       (SELECT true AS anon_6
        FROM pending
        WHERE pending.agent = chamvi_runs.agent
          AND pending.concurrency_key = chamvi_runs.concurrency_key
        LIMIT 1) IS NULL RETURNING chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.trigger) > 24000
                                             OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.trigger)
                                   END AS trigger, chamvi_runs.concurrency_key, chamvi_runs.thread,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.output) > 24000
                                             OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.output)
                                   END AS output,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.error) > 24000
                                             OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.error)
                                   END AS error, json_send(chamvi_runs.usage) AS usage,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.waiting) > 24000
                                             OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.waiting)
                                   END AS waiting,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.taint) > 24000
                                             OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.taint)
                                   END AS taint, chamvi_runs.claim_owner,
                                   timezone('UTC',
                                     chamvi_runs.claim_expires_at) AS claim_expires_at, chamvi_runs.cancel_requested,
                                   timezone('UTC',
                                     chamvi_runs.created_at) AS created_at,
                                   timezone('UTC',
                                     chamvi_runs.updated_at) AS updated_at,
                                   timezone('UTC',
                                     chamvi_runs.started_at) AS started_at,
                                   timezone('UTC',
                                     chamvi_runs.finished_at) AS finished_at, chamvi_runs.conversation_scope_id,
                                   chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
                                   chamvi_runs.conversation_channel, chamvi_runs.conversation_account,
                                   chamvi_runs.conversation_chat, chamvi_runs.conversation_audience,
                                   CASE
                                       WHEN (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL ELSE chamvi_runs.conversation_text
                                   END AS conversation_text,
                                   timezone('UTC',
                                     chamvi_runs.available_at) AS available_at,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.answer) > 24000
                                             OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.answer)
                                   END AS answer, chamvi_runs.attempts, chamvi_runs.approval_id,
                                   chamvi_runs.priority,
                                   CASE
                                       WHEN (pg_column_size(chamvi_runs.labels) > 24000
                                             OR octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.labels)
                                   END AS labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited),
                                             noted AS
  (INSERT INTO chamvi_run_waits (waiter_id,
                  awaited_id, wait_id, pending) SELECT paused.id AS id, named.id AS id_1,
                                                       $14::BIGINT AS anon_1, named.id IN
     (SELECT pending.id
      FROM pending) AS anon_2
   FROM paused
   JOIN unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_5) AS TEXT[])) AS named(id) ON true ON CONFLICT (waiter_id,
                                                                                                  awaited_id) DO UPDATE
   SET wait_id = excluded.wait_id, pending = excluded.pending)
SELECT paused.id, paused.agent, paused.status, paused.trigger, paused.concurrency_key,
       paused.thread, paused.output, paused.error, paused.usage, paused.waiting, paused.taint,
       paused.claim_owner, paused.claim_expires_at, paused.cancel_requested, paused.created_at,
       paused.updated_at, paused.started_at, paused.finished_at, paused.conversation_scope_id,
       paused.conversation_generation, paused.conversation_agent, paused.conversation_channel,
       paused.conversation_account, paused.conversation_chat, paused.conversation_audience,
       paused.conversation_text, paused.available_at, paused.answer, paused.attempts, paused.approval_id,
       paused.priority, paused.labels, paused.claim_lapsed, paused.awaited
FROM paused;

-- queue.set_limit

/* chamvi queue.set_limit */
INSERT INTO chamvi_agent_limits (agent,
               running, locked_by)
VALUES ($1::TEXT, $2::INTEGER, $3::BIGINT) ON CONFLICT (agent) DO
UPDATE
SET running = excluded.running, locked_by = excluded.locked_by;

-- queue.claim_next, once it has met a limit

/* chamvi queue.claim_next */ WITH RECURSIVE lanes(agent,
                                               priority, timed, due_at, arrival) AS
  (SELECT first.agent AS agent, first.priority AS priority, first.timed AS timed, first.due_at AS due_at,
          first.arrival AS arrival
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_1) AS TEXT[])) AS agent(name)
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = agent.name
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS first ON true
   UNION ALL SELECT following.agent AS agent, following.priority AS priority, following.timed AS timed,
                    following.due_at AS due_at, following.arrival AS arrival
   FROM lanes
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = lanes.agent
        AND (run.priority, run.timed) > (lanes.priority, lanes.timed)
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS following ON true),
                                             locked AS
  (UPDATE chamvi_agent_limits
   SET locked_by=$2::BIGINT
   WHERE chamvi_agent_limits.agent = any(array(
                                                 (SELECT wanted.agent
                                                  FROM chamvi_agent_limits AS wanted
                                                  WHERE wanted.agent = any(array(
                                                                                   (SELECT lanes.agent
                                                                                    FROM lanes
                                                                                    WHERE NOT lanes.timed
                                                                                      OR lanes.due_at <= $3::TIMESTAMP WITH TIME ZONE)))
                                                    AND wanted.running > 0
                                                    FOR NO KEY
                                                    UPDATE SKIP LOCKED))) RETURNING chamvi_agent_limits.agent)
UPDATE chamvi_runs
SET claim_lapsed=true
WHERE chamvi_runs.id = any(array(
                                   (SELECT expired.id
                                    FROM locked
                                    JOIN LATERAL
                                      (SELECT claimed.id AS id
                                       FROM chamvi_runs AS claimed
                                       WHERE claimed.agent = locked.agent
                                         AND claimed.status = 'running'
                                         AND claimed.claim_owner IS NOT NULL
                                         AND NOT claimed.claim_lapsed
                                         AND claimed.claim_expires_at <= $3::TIMESTAMP WITH TIME ZONE
                                       ORDER BY claimed.created_at, claimed.id
                                       FOR NO KEY UPDATE SKIP LOCKED) AS expired ON true)));

/* chamvi queue.claim_next */ WITH RECURSIVE lanes(agent,
                                               priority, timed, due_at, arrival) AS
  (SELECT first.agent AS agent, first.priority AS priority, first.timed AS timed, first.due_at AS due_at,
          first.arrival AS arrival
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_2) AS TEXT[])) AS agent(name)
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = agent.name
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS first ON true
   UNION ALL SELECT following.agent AS agent, following.priority AS priority, following.timed AS timed,
                    following.due_at AS due_at, following.arrival AS arrival
   FROM lanes
   JOIN LATERAL
     (SELECT run.agent AS agent, run.priority AS priority, run.timed AS timed, run.due_at AS due_at,
             run.arrival AS arrival
      FROM chamvi_runs AS run
      WHERE run.due_at IS NOT NULL
        AND run.agent = lanes.agent
        AND (run.priority, run.timed) > (lanes.priority, lanes.timed)
      ORDER BY run.agent, run.priority, run.timed, run.due_at, run.arrival
      LIMIT 1) AS following ON true),
                                             met AS
  (SELECT
     (SELECT true AS anon_1
      FROM lanes
      WHERE
          (SELECT true AS anon_1
           FROM chamvi_agent_limits
           WHERE chamvi_agent_limits.agent = lanes.agent
           LIMIT 1) IS NOT NULL
      LIMIT 1) IS NOT NULL AS met_limit,
     (SELECT true AS anon_1
      FROM chamvi_runs AS later
      WHERE later.key_place = 'later'
        AND later.available_at <= $2::TIMESTAMP WITH TIME ZONE
      ORDER BY later.available_at
      LIMIT 1) IS NOT NULL AS met_later), rooms AS MATERIALIZED
  (SELECT chamvi_agent_limits.agent AS agent,
          CASE
              WHEN (chamvi_agent_limits.locked_by = $3::BIGINT) THEN greatest(chamvi_agent_limits.running -
                                                                                (SELECT count(*) AS count_1
                                                                                 FROM LATERAL
                                                                                   (SELECT claimed.id AS id
                                                                                    FROM chamvi_runs AS claimed
                                                                                    WHERE claimed.agent = chamvi_agent_limits.agent
                                                                                      AND claimed.status = 'running'
                                                                                      AND claimed.claim_owner IS NOT NULL
                                                                                      AND NOT claimed.claim_lapsed
                                                                                    ORDER BY claimed.created_at,

                                                                                claimed.id) AS claims),
                                                                       0) ELSE 0
          END AS room
   FROM chamvi_agent_limits
   WHERE chamvi_agent_limits.agent = any(array(
                                                 (SELECT lanes.agent
                                                  FROM lanes
                                                  WHERE NOT lanes.timed
                                                    OR lanes.due_at <= $2::TIMESTAMP WITH TIME ZONE)))), taken AS MATERIALIZED
  (SELECT ranked.id AS id, ranked.agent AS agent, ranked.priority AS priority, ranked.timed AS timed,
          ranked.due_at AS due_at, ranked.arrival AS arrival, ranked.number AS number
   FROM
     (SELECT fronts.id AS id, fronts.agent AS agent, fronts.priority AS priority,
             fronts.timed AS timed, fronts.due_at AS due_at, fronts.arrival AS arrival,
             row_number() OVER (PARTITION BY fronts.agent
                                ORDER BY fronts.priority DESC,
                       fronts.due_at, fronts.arrival) AS number
      FROM
        (SELECT front.id AS id, front.agent AS agent, front.priority AS priority, front.timed AS timed,
                front.due_at AS due_at, front.arrival AS arrival
         FROM lanes
         JOIN LATERAL
           (SELECT run.id AS id, run.agent AS agent, run.priority AS priority, run.timed AS timed,
                   run.due_at AS due_at, run.arrival AS arrival
            FROM chamvi_runs AS run
            WHERE run.agent = lanes.agent
              AND run.priority = lanes.priority
              AND run.timed = lanes.timed
              AND run.due_at IS NOT NULL
              AND (run.due_at, run.arrival) >= (lanes.due_at, lanes.arrival)
              AND run.due_at <= CASE WHEN lanes.timed THEN $2::TIMESTAMP WITH TIME ZONE ELSE 'infinity'
                                END
              AND (run.claim_expires_at IS NULL
                   OR run.claim_expires_at <= $2::TIMESTAMP WITH TIME ZONE)
            ORDER BY run.due_at, run.arrival
            LIMIT least($4::BIGINT,
                          (SELECT rooms.room
                           FROM rooms
                           WHERE rooms.agent = lanes.agent))
            FOR NO KEY UPDATE SKIP LOCKED) AS front ON true
         WHERE NOT lanes.timed
           OR lanes.due_at <= $2::TIMESTAMP WITH TIME ZONE) AS fronts) AS ranked
   WHERE ranked.number <= least($4::BIGINT,
                                  (SELECT rooms.room
                                   FROM rooms
                                   WHERE rooms.agent = ranked.agent))
     AND NOT
       (SELECT met.met_later
        FROM met)
   ORDER BY ranked.priority DESC, ranked.due_at, ranked.arrival
   LIMIT $4::BIGINT), share AS
  (SELECT FLOOR(24000 / greatest(
                                   (SELECT count(*) AS count_2
                                    FROM taken), 1)) AS bytes), claimed AS
  (UPDATE chamvi_runs
   SET status='running', claim_owner=($5::TEXT || CAST(chamvi_runs.arrival AS TEXT)),
       claim_expires_at=$6::TIMESTAMP WITH TIME ZONE, updated_at=$2::TIMESTAMP WITH TIME ZONE,
                                                                                         started_at=coalesce(chamvi_runs.started_at,

                                                                                                      $2::TIMESTAMP WITH TIME ZONE),
                                                                                         available_at=NULL,
                                                                                         attempts=(least(chamvi_runs.attempts,

                                                                                                     2147483646) + 1),
                                                                                         claim_floor=$6::TIMESTAMP WITH TIME ZONE,
                                                                                                                             claim_lapsed=false,
                                                                                                                                          wait_id=NULL
   WHERE chamvi_runs.id = any(array(
                                      (SELECT taken.id
                                       FROM taken))) RETURNING chamvi_runs.id, chamvi_runs.agent,
                                                               chamvi_runs.status,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.trigger) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.trigger)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.trigger)
                                                               END AS trigger,
                                                               chamvi_runs.concurrency_key, chamvi_runs.thread,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.output) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.output)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.output)
                                                               END AS output,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.error) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.error)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.error)
                                                               END AS error,
                                                               json_send(chamvi_runs.usage) AS usage,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.waiting) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.waiting)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.waiting)
                                                               END AS waiting,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.taint) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.taint)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.taint)
                                                               END AS taint,
                                                               chamvi_runs.claim_owner,
                                                               timezone('UTC',

                                                                 chamvi_runs.claim_expires_at) AS claim_expires_at,
                                                               chamvi_runs.cancel_requested,
                                                               timezone('UTC',

                                                                 chamvi_runs.created_at) AS created_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.updated_at) AS updated_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.started_at) AS started_at,
                                                               timezone('UTC',

                                                                 chamvi_runs.finished_at) AS finished_at,
                                                               chamvi_runs.conversation_scope_id,
                                                               chamvi_runs.conversation_generation,
                                                               chamvi_runs.conversation_agent,
                                                               chamvi_runs.conversation_channel,
                                                               chamvi_runs.conversation_account,
                                                               chamvi_runs.conversation_chat,
                                                               chamvi_runs.conversation_audience,
                                                               CASE
                                                                   WHEN (octet_length(chamvi_runs.conversation_text) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN NULL
                                                                   ELSE chamvi_runs.conversation_text
                                                               END AS conversation_text,
                                                               timezone('UTC',

                                                                 chamvi_runs.available_at) AS available_at,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.answer) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.answer)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.answer)
                                                               END AS answer,
                                                               chamvi_runs.attempts,
                                                               chamvi_runs.approval_id,
                                                               chamvi_runs.priority,
                                                               CASE
                                                                   WHEN (pg_column_size(chamvi_runs.labels) >
                                                                           (SELECT share.bytes
                                                                            FROM share)
                                                                         OR octet_length(json_send(chamvi_runs.labels)) >
                                                                           (SELECT share.bytes
                                                                            FROM share)) THEN ''::bytea
                                                                   ELSE json_send(chamvi_runs.labels)
                                                               END AS labels,
                                                               chamvi_runs.claim_lapsed,
                                                               chamvi_runs.awaited)
SELECT met.met_limit, met.met_later, claimed.id, claimed.agent, claimed.status, claimed.trigger,
       claimed.concurrency_key, claimed.thread, claimed.output, claimed.error, claimed.usage,
       claimed.waiting, claimed.taint, claimed.claim_owner, claimed.claim_expires_at,
       claimed.cancel_requested, claimed.created_at, claimed.updated_at, claimed.started_at,
       claimed.finished_at, claimed.conversation_scope_id, claimed.conversation_generation,
       claimed.conversation_agent, claimed.conversation_channel, claimed.conversation_account,
       claimed.conversation_chat, claimed.conversation_audience, claimed.conversation_text,
       claimed.available_at, claimed.answer, claimed.attempts, claimed.approval_id, claimed.priority,
       claimed.labels, claimed.claim_lapsed, claimed.awaited, taken.timed,
       timezone('UTC', taken.due_at) AS due_at, taken.arrival
FROM met
LEFT OUTER JOIN (claimed
                 FULL OUTER JOIN taken ON claimed.id = taken.id) ON true;

-- queue.finish, of a child with a concurrency key

/* chamvi queue.finish */
INSERT INTO chamvi_key_lines (agent,
               concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT AS anon_1
FROM
  (SELECT line.agent AS agent, line.concurrency_key AS concurrency_key
   FROM
     (SELECT run.agent AS agent, run.concurrency_key AS concurrency_key
      FROM chamvi_runs AS run
      WHERE run.id = $2::TEXT
      LIMIT ALL
      OFFSET 0) AS line
   WHERE line.concurrency_key IS NOT NULL
   ORDER BY line.agent, line.concurrency_key
   LIMIT ALL
   OFFSET 0) AS wanted
WHERE
    (SELECT true AS anon_2
     FROM chamvi_key_lines AS line
     WHERE line.agent = wanted.agent
       AND line.concurrency_key = wanted.concurrency_key
       FOR NO KEY
       UPDATE) IS NOT false ON CONFLICT (agent, concurrency_key) DO
  UPDATE
  SET locked_by = $1::BIGINT;

/* chamvi queue.finish */
UPDATE chamvi_runs
SET status=$1::TEXT, output=$2::JSON, error=$3::JSON, waiting=$4::JSON,
                            claim_owner=$5::TEXT, claim_expires_at=$6::TIMESTAMP WITH TIME ZONE,
                                                                                           updated_at=$7::TIMESTAMP WITH TIME ZONE,
                                                                                                                              finished_at=$8::TIMESTAMP WITH TIME ZONE,
                                                                                                                                                                  available_at=$9::TIMESTAMP WITH TIME ZONE,
                                                                                                                                                                                                       answer=$10::JSON,
                                                                                                                                                                                                       approval_id=$11::TEXT,
                                                                                                                                                                                                       wait_artifact_ids=$12::TEXT[], option_digests=$13::BYTEA[], key_place=CASE
                                                                                                                                                                                                                                                                                 WHEN (chamvi_runs.concurrency_key IS NULL
                                                                                                                                                                                                                                                                                       OR $1::TEXT IN ('completed',
                                                                                                                                                                                                                                                                                                       'failed',
                                                                                                                                                                                                                                                                                                       'cancelled')) THEN NULL
                                                                                                                                                                                                                                                                                 WHEN ($1::TEXT != 'queued'
                                                                                                                                                                                                                                                                                       AND chamvi_runs.key_place = 'first'
                                                                                                                                                                                                                                                                                       AND chamvi_runs.agent = chamvi_runs.agent
                                                                                                                                                                                                                                                                                       AND chamvi_runs.concurrency_key = chamvi_runs.concurrency_key) THEN 'first'
                                                                                                                                                                                                                                                                                 WHEN ($1::TEXT = 'queued'
                                                                                                                                                                                                                                                                                       AND $9::TIMESTAMP WITH TIME ZONE > $14::TIMESTAMP WITH TIME ZONE) THEN 'later'
                                                                                                                                                                                                                                                                                 ELSE 'behind'
                                                                                                                                                                                                                                                                             END,
                                                                                                                                                                                                                                                                             claim_floor=CASE
                                                                                                                                                                                                                                                                                             WHEN (chamvi_runs.claim_floor >= $15::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                                                                                                                                                                                                             ELSE $6::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                                                                         END,
                                                                                                                                                                                                                                                                                         claim_lapsed=false
WHERE chamvi_runs.id = $16::TEXT
  AND (chamvi_runs.status IN ('running')) IS true
  AND (chamvi_runs.claim_owner = $17::TEXT) IS true
  AND (chamvi_runs.concurrency_key IS NULL
       OR
         (SELECT line.locked_by
          FROM chamvi_key_lines AS line
          WHERE line.agent = chamvi_runs.agent
            AND line.concurrency_key = chamvi_runs.concurrency_key) = $18::BIGINT) RETURNING chamvi_runs.id,
                                                                                             chamvi_runs.agent,
                                                                                             chamvi_runs.status,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.trigger) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.trigger)
                                                                                             END AS trigger,
                                                                                             chamvi_runs.concurrency_key,
                                                                                             chamvi_runs.thread,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.output) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.output)
                                                                                             END AS output,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.error) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.error)
                                                                                             END AS error,
                                                                                             json_send(chamvi_runs.usage) AS usage,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.waiting) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.waiting)
                                                                                             END AS waiting,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.taint) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.taint)
                                                                                             END AS taint,
                                                                                             chamvi_runs.claim_owner,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.claim_expires_at) AS claim_expires_at,
                                                                                             chamvi_runs.cancel_requested,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.created_at) AS created_at,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.updated_at) AS updated_at,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.started_at) AS started_at,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.finished_at) AS finished_at,
                                                                                             chamvi_runs.conversation_scope_id,
                                                                                             chamvi_runs.conversation_generation,
                                                                                             chamvi_runs.conversation_agent,
                                                                                             chamvi_runs.conversation_channel,
                                                                                             chamvi_runs.conversation_account,
                                                                                             chamvi_runs.conversation_chat,
                                                                                             chamvi_runs.conversation_audience,
                                                                                             CASE
                                                                                                 WHEN (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL
                                                                                                 ELSE chamvi_runs.conversation_text
                                                                                             END AS conversation_text,
                                                                                             timezone('UTC',

                                                                                               chamvi_runs.available_at) AS available_at,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.answer) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.answer)
                                                                                             END AS answer,
                                                                                             chamvi_runs.attempts,
                                                                                             chamvi_runs.approval_id,
                                                                                             chamvi_runs.priority,
                                                                                             CASE
                                                                                                 WHEN (pg_column_size(chamvi_runs.labels) > 24000
                                                                                                       OR octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea
                                                                                                 ELSE json_send(chamvi_runs.labels)
                                                                                             END AS labels,
                                                                                             chamvi_runs.claim_lapsed,
                                                                                             chamvi_runs.awaited;

/* chamvi queue.finish */ WITH settled AS
  (UPDATE chamvi_run_waits
   SET pending=false
   WHERE chamvi_run_waits.awaited_id = any(array(
                                                   (SELECT run.id
                                                    FROM chamvi_runs AS run
                                                    WHERE run.id = $1::TEXT
                                                      AND run.awaited
                                                      AND (run.status IN ('completed',
                                                                      'failed',
                                                                      'cancelled')) IS true)))
     AND chamvi_run_waits.pending RETURNING chamvi_run_waits.waiter_id, chamvi_run_waits.wait_id)
UPDATE chamvi_runs
SET status=CASE
               WHEN (chamvi_runs.waits_left =
                       (SELECT count(*) AS count_1
                        FROM settled
                        WHERE settled.waiter_id = chamvi_runs.id
                          AND settled.wait_id = chamvi_runs.wait_id)) THEN 'interrupted' ELSE chamvi_runs.status
           END, updated_at=CASE
                               WHEN (chamvi_runs.waits_left =
                                       (SELECT count(*) AS count_1
                                        FROM settled
                                        WHERE settled.waiter_id = chamvi_runs.id
                                          AND settled.wait_id = chamvi_runs.wait_id)) THEN $2::TIMESTAMP WITH TIME ZONE ELSE chamvi_runs.updated_at
                           END, available_at=CASE
                                                 WHEN (chamvi_runs.waits_left =
                                                         (SELECT count(*) AS count_1
                                                          FROM settled
                                                          WHERE settled.waiter_id = chamvi_runs.id
                                                            AND settled.wait_id = chamvi_runs.wait_id)) THEN NULL ELSE chamvi_runs.available_at
                                             END,
                                             waits_left=(chamvi_runs.waits_left -
                                                           (SELECT count(*) AS count_1
                                                            FROM settled
                                                            WHERE settled.waiter_id = chamvi_runs.id
                                                              AND settled.wait_id = chamvi_runs.wait_id))
WHERE chamvi_runs.id = any(array(
                                   (SELECT settled.waiter_id
                                    FROM settled)))
  AND (chamvi_runs.status = 'waiting'
       AND
         (SELECT count(*) AS count_1
          FROM settled
          WHERE settled.waiter_id = chamvi_runs.id
            AND settled.wait_id = chamvi_runs.wait_id) > 0) IS true;

/* chamvi queue.finish */ WITH lines AS
  (SELECT wanted.agent AS agent, wanted.concurrency_key AS concurrency_key, first.id AS first_id,
          best.id AS best_id, first.queued
   AND (NOT best.queued
        OR best.arrival < first.arrival) AS outranked,
     (SELECT true AS anon_1
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place IS NOT NULL
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) IS NULL AS is_empty
   FROM
     (SELECT line.agent AS agent, line.concurrency_key AS concurrency_key
      FROM
        (SELECT run.agent AS agent, run.concurrency_key AS concurrency_key
         FROM chamvi_runs AS run
         WHERE run.id = $1::TEXT
         LIMIT ALL
         OFFSET 0) AS line
      WHERE line.concurrency_key IS NOT NULL
      ORDER BY line.agent, line.concurrency_key
      LIMIT ALL
      OFFSET 0) AS wanted
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'first'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS first ON true
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'behind'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS best ON true
   WHERE
       (SELECT line.locked_by
        FROM chamvi_key_lines AS line
        WHERE line.agent = wanted.agent
          AND line.concurrency_key = wanted.concurrency_key) = $2::BIGINT),
                               now_behind AS
  (UPDATE chamvi_runs
   SET key_place='behind'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.first_id
                                       FROM lines
                                       WHERE lines.outranked)))
     AND (chamvi_runs.status = 'queued') IS true RETURNING chamvi_runs.id),
                               now_first AS
  (UPDATE chamvi_runs
   SET key_place='first'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.best_id
                                       FROM lines
                                       WHERE lines.first_id IS NULL
                                         OR lines.first_id = any(array(
                                                                         (SELECT now_behind.id
                                                                          FROM now_behind)))))) RETURNING chamvi_runs.id)
DELETE
FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
                                          (SELECT
                                             (SELECT line.ctid
                                              FROM chamvi_key_lines AS line
                                              WHERE line.agent = lines.agent
                                                AND line.concurrency_key = lines.concurrency_key) AS anon_2
                                           FROM lines
                                           WHERE lines.is_empty)));

-- queue.pause

/* chamvi queue.pause */
UPDATE chamvi_runs
SET status=$1::TEXT, waiting=$2::JSON, claim_owner=$3::TEXT, claim_expires_at=$4::TIMESTAMP WITH TIME ZONE,
                                                                                                      updated_at=$5::TIMESTAMP WITH TIME ZONE,
                                                                                                                                         available_at=$6::TIMESTAMP WITH TIME ZONE,
                                                                                                                                                                              answer=$7::JSON,
                                                                                                                                                                              attempts=$8::INTEGER,
                                                                                                                                                                              approval_id=$9::TEXT,
                                                                                                                                                                              wait_artifact_ids=$10::TEXT[], option_digests=$11::BYTEA[], claim_floor=CASE
                                                                                                                                                                                                                                                          WHEN (chamvi_runs.claim_floor >= $12::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                                                                                                                                                                          ELSE $4::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                                      END,
                                                                                                                                                                                                                                                      claim_lapsed=false
WHERE chamvi_runs.id = $13::TEXT
  AND (chamvi_runs.status IN ('running')) IS true
  AND (chamvi_runs.claim_owner = $14::TEXT) IS true
  AND (chamvi_runs.cancel_requested IS NOT true) IS true RETURNING chamvi_runs.id,
                                                                   chamvi_runs.agent,
                                                                   chamvi_runs.status,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.trigger) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.trigger)
                                                                   END AS trigger,
                                                                   chamvi_runs.concurrency_key,
                                                                   chamvi_runs.thread,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.output) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.output)
                                                                   END AS output,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.error) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.error)
                                                                   END AS error,
                                                                   json_send(chamvi_runs.usage) AS usage,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.waiting) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.waiting)
                                                                   END AS waiting,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.taint) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.taint)
                                                                   END AS taint,
                                                                   chamvi_runs.claim_owner,
                                                                   timezone('UTC',

                                                                     chamvi_runs.claim_expires_at) AS claim_expires_at,
                                                                   chamvi_runs.cancel_requested,
                                                                   timezone('UTC',

                                                                     chamvi_runs.created_at) AS created_at,
                                                                   timezone('UTC',

                                                                     chamvi_runs.updated_at) AS updated_at,
                                                                   timezone('UTC',

                                                                     chamvi_runs.started_at) AS started_at,
                                                                   timezone('UTC',

                                                                     chamvi_runs.finished_at) AS finished_at,
                                                                   chamvi_runs.conversation_scope_id,
                                                                   chamvi_runs.conversation_generation,
                                                                   chamvi_runs.conversation_agent,
                                                                   chamvi_runs.conversation_channel,
                                                                   chamvi_runs.conversation_account,
                                                                   chamvi_runs.conversation_chat,
                                                                   chamvi_runs.conversation_audience,
                                                                   CASE
                                                                       WHEN (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL
                                                                       ELSE chamvi_runs.conversation_text
                                                                   END AS conversation_text,
                                                                   timezone('UTC',

                                                                     chamvi_runs.available_at) AS available_at,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.answer) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.answer)
                                                                   END AS answer,
                                                                   chamvi_runs.attempts,
                                                                   chamvi_runs.approval_id,
                                                                   chamvi_runs.priority,
                                                                   CASE
                                                                       WHEN (pg_column_size(chamvi_runs.labels) > 24000
                                                                             OR octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea
                                                                       ELSE json_send(chamvi_runs.labels)
                                                                   END AS labels,
                                                                   chamvi_runs.claim_lapsed,
                                                                   chamvi_runs.awaited;

-- queue.resume

/* chamvi queue.resume */
UPDATE chamvi_runs
SET status=$1::TEXT, updated_at=$2::TIMESTAMP WITH TIME ZONE,
                                                        available_at=$3::TIMESTAMP WITH TIME ZONE,
                                                                                             answer=$4::JSON
WHERE chamvi_runs.id = $5::TEXT
  AND (chamvi_runs.status IN ('waiting')) IS true
  AND (chamvi_runs.approval_id = $6::TEXT) IS true
  AND (chamvi_runs.available_at IS NULL
       OR chamvi_runs.available_at > $7::TIMESTAMP WITH TIME ZONE) IS true
  AND (chamvi_runs.option_digests IS NULL
       OR (chamvi_runs.option_digests @> $8::BYTEA[])) IS true RETURNING chamvi_runs.id,
                                                                         chamvi_runs.agent,
                                                                         chamvi_runs.status,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.trigger) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.trigger)
                                                                         END AS trigger,
                                                                         chamvi_runs.concurrency_key,
                                                                         chamvi_runs.thread,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.output) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.output)
                                                                         END AS output,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.error) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.error)
                                                                         END AS error,
                                                                         json_send(chamvi_runs.usage) AS usage,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.waiting) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.waiting)
                                                                         END AS waiting,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.taint) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.taint)
                                                                         END AS taint,
                                                                         chamvi_runs.claim_owner,
                                                                         timezone('UTC',

                                                                           chamvi_runs.claim_expires_at) AS claim_expires_at,
                                                                         chamvi_runs.cancel_requested,
                                                                         timezone('UTC',

                                                                           chamvi_runs.created_at) AS created_at,
                                                                         timezone('UTC',

                                                                           chamvi_runs.updated_at) AS updated_at,
                                                                         timezone('UTC',

                                                                           chamvi_runs.started_at) AS started_at,
                                                                         timezone('UTC',

                                                                           chamvi_runs.finished_at) AS finished_at,
                                                                         chamvi_runs.conversation_scope_id,
                                                                         chamvi_runs.conversation_generation,
                                                                         chamvi_runs.conversation_agent,
                                                                         chamvi_runs.conversation_channel,
                                                                         chamvi_runs.conversation_account,
                                                                         chamvi_runs.conversation_chat,
                                                                         chamvi_runs.conversation_audience,
                                                                         CASE
                                                                             WHEN (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL
                                                                             ELSE chamvi_runs.conversation_text
                                                                         END AS conversation_text,
                                                                         timezone('UTC',

                                                                           chamvi_runs.available_at) AS available_at,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.answer) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.answer)
                                                                         END AS answer,
                                                                         chamvi_runs.attempts,
                                                                         chamvi_runs.approval_id,
                                                                         chamvi_runs.priority,
                                                                         CASE
                                                                             WHEN (pg_column_size(chamvi_runs.labels) > 24000
                                                                                   OR octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea
                                                                             ELSE json_send(chamvi_runs.labels)
                                                                         END AS labels,
                                                                         chamvi_runs.claim_lapsed,
                                                                         chamvi_runs.awaited;

-- queue.cancel, of a run with no children

/* chamvi queue.cancel */
INSERT INTO chamvi_key_lines (agent,
               concurrency_key, locked_by)
SELECT wanted.agent, wanted.concurrency_key, $1::BIGINT AS anon_1
FROM
  (SELECT line.agent AS agent, line.concurrency_key AS concurrency_key
   FROM
     (SELECT DISTINCT anon_2.agent AS agent, anon_2.concurrency_key AS concurrency_key
      FROM unnest(CAST(
                         (SELECT $2::TEXT[] AS anon_4) AS TEXT[])) AS anon_3(value)
      JOIN LATERAL
        (SELECT run.agent AS agent, run.concurrency_key AS concurrency_key
         FROM chamvi_runs AS run
         WHERE run.id = anon_3.value
         LIMIT 1) AS anon_2 ON true
      LIMIT ALL
      OFFSET 0) AS line
   WHERE line.concurrency_key IS NOT NULL
   ORDER BY line.agent, line.concurrency_key
   LIMIT ALL
   OFFSET 0) AS wanted
WHERE
    (SELECT true AS anon_5
     FROM chamvi_key_lines AS line
     WHERE line.agent = wanted.agent
       AND line.concurrency_key = wanted.concurrency_key
       FOR NO KEY
       UPDATE) IS NOT false ON CONFLICT (agent, concurrency_key) DO
  UPDATE
  SET locked_by = $1::BIGINT;

/* chamvi queue.cancel */
SELECT anon_1.id, anon_1.status
FROM unnest(CAST(
                   (SELECT $1::TEXT[] AS anon_3) AS TEXT[])) AS anon_2(value)
JOIN LATERAL
  (SELECT chamvi_runs.id AS id, chamvi_runs.status AS status
   FROM chamvi_runs
   WHERE chamvi_runs.id = anon_2.value
   LIMIT 1
   FOR UPDATE) AS anon_1 ON true;

/* chamvi queue.cancel */
UPDATE chamvi_runs
SET cancel_requested=$1::BOOLEAN, updated_at=$2::TIMESTAMP WITH TIME ZONE
WHERE chamvi_runs.id = any(CAST(
                                  (SELECT $3::TEXT[] AS anon_1) AS TEXT[]))
  AND (chamvi_runs.status IN ('running')) IS true
  AND (chamvi_runs.claim_expires_at > $4::TIMESTAMP WITH TIME ZONE) IS true
  AND (chamvi_runs.concurrency_key IS NULL
       OR
         (SELECT line.locked_by
          FROM chamvi_key_lines AS line
          WHERE line.agent = chamvi_runs.agent
            AND line.concurrency_key = chamvi_runs.concurrency_key) = $5::BIGINT)
  AND
    (SELECT true AS anon_2
     FROM chamvi_runs AS child
     WHERE child.parent_id = $6::TEXT
       AND child.is_child
     LIMIT 1) IS NULL;

/* chamvi queue.cancel */
UPDATE chamvi_runs
SET status=$1::TEXT, output=$2::JSON, error=$3::JSON, waiting=$4::JSON,
                            claim_owner=$5::TEXT, claim_expires_at=$6::TIMESTAMP WITH TIME ZONE,
                                                                                           updated_at=$7::TIMESTAMP WITH TIME ZONE,
                                                                                                                              finished_at=$8::TIMESTAMP WITH TIME ZONE,
                                                                                                                                                                  available_at=$9::TIMESTAMP WITH TIME ZONE,
                                                                                                                                                                                                       answer=$10::JSON,
                                                                                                                                                                                                       approval_id=$11::TEXT,
                                                                                                                                                                                                       wait_artifact_ids=$12::TEXT[], option_digests=$13::BYTEA[], key_place=CASE
                                                                                                                                                                                                                                                                                 WHEN (chamvi_runs.concurrency_key IS NULL
                                                                                                                                                                                                                                                                                       OR $1::TEXT IN ('completed',
                                                                                                                                                                                                                                                                                                       'failed',
                                                                                                                                                                                                                                                                                                       'cancelled')) THEN NULL
                                                                                                                                                                                                                                                                                 WHEN ($1::TEXT != 'queued'
                                                                                                                                                                                                                                                                                       AND chamvi_runs.key_place = 'first'
                                                                                                                                                                                                                                                                                       AND chamvi_runs.agent = chamvi_runs.agent
                                                                                                                                                                                                                                                                                       AND chamvi_runs.concurrency_key = chamvi_runs.concurrency_key) THEN 'first'
                                                                                                                                                                                                                                                                                 WHEN ($1::TEXT = 'queued'
                                                                                                                                                                                                                                                                                       AND $9::TIMESTAMP WITH TIME ZONE > $14::TIMESTAMP WITH TIME ZONE) THEN 'later'
                                                                                                                                                                                                                                                                                 ELSE 'behind'
                                                                                                                                                                                                                                                                             END,
                                                                                                                                                                                                                                                                             claim_floor=CASE
                                                                                                                                                                                                                                                                                             WHEN (chamvi_runs.claim_floor >= $15::TIMESTAMP WITH TIME ZONE) THEN chamvi_runs.claim_floor
                                                                                                                                                                                                                                                                                             ELSE $6::TIMESTAMP WITH TIME ZONE
                                                                                                                                                                                                                                                                                         END,
                                                                                                                                                                                                                                                                                         claim_lapsed=false
WHERE chamvi_runs.id = any(CAST(
                                  (SELECT $16::TEXT[] AS anon_1) AS TEXT[]))
  AND (chamvi_runs.status IN ('queued', 'running', 'waiting', 'interrupted')) IS true
  AND (chamvi_runs.status != 'running'
       OR chamvi_runs.claim_expires_at IS NULL
       OR chamvi_runs.claim_expires_at <= $17::TIMESTAMP WITH TIME ZONE) IS true
  AND (chamvi_runs.concurrency_key IS NULL
       OR
         (SELECT line.locked_by
          FROM chamvi_key_lines AS line
          WHERE line.agent = chamvi_runs.agent
            AND line.concurrency_key = chamvi_runs.concurrency_key) = $18::BIGINT)
  AND
    (SELECT true AS anon_2
     FROM chamvi_runs AS child
     WHERE child.parent_id = $19::TEXT
       AND child.is_child
     LIMIT 1) IS NULL;

/* chamvi queue.cancel */ WITH settled AS
  (UPDATE chamvi_run_waits
   SET pending=false
   WHERE chamvi_run_waits.awaited_id = any(array(
                                                   (SELECT run.id
                                                    FROM chamvi_runs AS run
                                                    WHERE run.id = any(CAST(
                                                                              (SELECT $1::TEXT[] AS anon_1) AS TEXT[]))
                                                      AND run.awaited
                                                      AND (run.status IN ('completed',
                                                                       'failed',
                                                                       'cancelled')) IS true)))
     AND chamvi_run_waits.pending RETURNING chamvi_run_waits.waiter_id, chamvi_run_waits.wait_id)
UPDATE chamvi_runs
SET status=CASE
               WHEN (chamvi_runs.waits_left =
                       (SELECT count(*) AS count_1
                        FROM settled
                        WHERE settled.waiter_id = chamvi_runs.id
                          AND settled.wait_id = chamvi_runs.wait_id)) THEN 'interrupted' ELSE chamvi_runs.status
           END, updated_at=CASE
                               WHEN (chamvi_runs.waits_left =
                                       (SELECT count(*) AS count_1
                                        FROM settled
                                        WHERE settled.waiter_id = chamvi_runs.id
                                          AND settled.wait_id = chamvi_runs.wait_id)) THEN $2::TIMESTAMP WITH TIME ZONE ELSE chamvi_runs.updated_at
                           END, available_at=CASE
                                                 WHEN (chamvi_runs.waits_left =
                                                         (SELECT count(*) AS count_1
                                                          FROM settled
                                                          WHERE settled.waiter_id = chamvi_runs.id
                                                            AND settled.wait_id = chamvi_runs.wait_id)) THEN NULL ELSE chamvi_runs.available_at
                                             END,
                                             waits_left=(chamvi_runs.waits_left -
                                                           (SELECT count(*) AS count_1
                                                            FROM settled
                                                            WHERE settled.waiter_id = chamvi_runs.id
                                                              AND settled.wait_id = chamvi_runs.wait_id))
WHERE chamvi_runs.id = any(array(
                                   (SELECT settled.waiter_id
                                    FROM settled)))
  AND (chamvi_runs.status = 'waiting'
       AND
         (SELECT count(*) AS count_1
          FROM settled
          WHERE settled.waiter_id = chamvi_runs.id
            AND settled.wait_id = chamvi_runs.wait_id) > 0) IS true;

/* chamvi queue.cancel */
SELECT chamvi_runs.id, chamvi_runs.agent, chamvi_runs.status,
       CASE
           WHEN (pg_column_size(chamvi_runs.trigger) > 24000
                 OR octet_length(json_send(chamvi_runs.trigger)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.trigger)
       END AS trigger, chamvi_runs.concurrency_key, chamvi_runs.thread,
       CASE
           WHEN (pg_column_size(chamvi_runs.output) > 24000
                 OR octet_length(json_send(chamvi_runs.output)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.output)
       END AS output,
       CASE
           WHEN (pg_column_size(chamvi_runs.error) > 24000
                 OR octet_length(json_send(chamvi_runs.error)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.error)
       END AS error, json_send(chamvi_runs.usage) AS usage,
       CASE
           WHEN (pg_column_size(chamvi_runs.waiting) > 24000
                 OR octet_length(json_send(chamvi_runs.waiting)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.waiting)
       END AS waiting,
       CASE
           WHEN (pg_column_size(chamvi_runs.taint) > 24000
                 OR octet_length(json_send(chamvi_runs.taint)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.taint)
       END AS taint, chamvi_runs.claim_owner,
       timezone('UTC', chamvi_runs.claim_expires_at) AS claim_expires_at, chamvi_runs.cancel_requested,
       timezone('UTC', chamvi_runs.created_at) AS created_at, timezone('UTC',

                                                                chamvi_runs.updated_at) AS updated_at,
       timezone('UTC', chamvi_runs.started_at) AS started_at, timezone('UTC',

                                                                chamvi_runs.finished_at) AS finished_at,
       chamvi_runs.conversation_scope_id, chamvi_runs.conversation_generation, chamvi_runs.conversation_agent,
       chamvi_runs.conversation_channel, chamvi_runs.conversation_account, chamvi_runs.conversation_chat,
       chamvi_runs.conversation_audience,
       CASE
           WHEN (octet_length(chamvi_runs.conversation_text) > 24000) THEN NULL ELSE chamvi_runs.conversation_text
       END AS conversation_text, timezone('UTC',
                                   chamvi_runs.available_at) AS available_at,
       CASE
           WHEN (pg_column_size(chamvi_runs.answer) > 24000
                 OR octet_length(json_send(chamvi_runs.answer)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.answer)
       END AS answer, chamvi_runs.attempts, chamvi_runs.approval_id, chamvi_runs.priority,
       CASE
           WHEN (pg_column_size(chamvi_runs.labels) > 24000
                 OR octet_length(json_send(chamvi_runs.labels)) > 24000) THEN ''::bytea ELSE json_send(chamvi_runs.labels)
       END AS labels, chamvi_runs.claim_lapsed, chamvi_runs.awaited,
  (SELECT true AS anon_1
   FROM chamvi_runs AS child
   WHERE child.parent_id = $1::TEXT
     AND child.is_child
   LIMIT 1) IS NOT NULL
OR NOT (chamvi_runs.concurrency_key IS NULL
        OR
          (SELECT line.locked_by
           FROM chamvi_key_lines AS line
           WHERE line.agent = chamvi_runs.agent
             AND line.concurrency_key = chamvi_runs.concurrency_key) = $2::BIGINT) AS needs_more
FROM chamvi_runs
WHERE chamvi_runs.id = $1::TEXT;

/* chamvi queue.cancel */ WITH lines AS
  (SELECT wanted.agent AS agent, wanted.concurrency_key AS concurrency_key, first.id AS first_id,
          best.id AS best_id, first.queued
   AND (NOT best.queued
        OR best.arrival < first.arrival) AS outranked,
     (SELECT true AS anon_1
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place IS NOT NULL
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) IS NULL AS is_empty
   FROM
     (SELECT line.agent AS agent, line.concurrency_key AS concurrency_key
      FROM
        (SELECT DISTINCT anon_2.agent AS agent, anon_2.concurrency_key AS concurrency_key
         FROM unnest(CAST(
                            (SELECT $1::TEXT[] AS anon_4) AS TEXT[])) AS anon_3(value)
         JOIN LATERAL
           (SELECT run.agent AS agent, run.concurrency_key AS concurrency_key
            FROM chamvi_runs AS run
            WHERE run.id = anon_3.value
            LIMIT 1) AS anon_2 ON true
         LIMIT ALL
         OFFSET 0) AS line
      WHERE line.concurrency_key IS NOT NULL
      ORDER BY line.agent, line.concurrency_key
      LIMIT ALL
      OFFSET 0) AS wanted
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'first'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS first ON true
   LEFT OUTER JOIN LATERAL
     (SELECT member.id AS id, member.status = 'queued' AS queued, member.arrival AS arrival
      FROM chamvi_runs AS member
      WHERE member.agent = wanted.agent
        AND member.concurrency_key = wanted.concurrency_key
        AND member.key_place = 'behind'
      ORDER BY member.key_place, member.status = 'queued', member.arrival
      LIMIT 1) AS best ON true
   WHERE
       (SELECT line.locked_by
        FROM chamvi_key_lines AS line
        WHERE line.agent = wanted.agent
          AND line.concurrency_key = wanted.concurrency_key) = $2::BIGINT),
                               now_behind AS
  (UPDATE chamvi_runs
   SET key_place='behind'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.first_id
                                       FROM lines
                                       WHERE lines.outranked)))
     AND (chamvi_runs.status = 'queued') IS true RETURNING chamvi_runs.id),
                               now_first AS
  (UPDATE chamvi_runs
   SET key_place='first'
   WHERE chamvi_runs.id = any(array(
                                      (SELECT lines.best_id
                                       FROM lines
                                       WHERE lines.first_id IS NULL
                                         OR lines.first_id = any(array(
                                                                         (SELECT now_behind.id
                                                                          FROM now_behind)))))) RETURNING chamvi_runs.id)
DELETE
FROM chamvi_key_lines
WHERE chamvi_key_lines.ctid = any(array(
                                          (SELECT
                                             (SELECT line.ctid
                                              FROM chamvi_key_lines AS line
                                              WHERE line.agent = lines.agent
                                                AND line.concurrency_key = lines.concurrency_key) AS anon_5
                                           FROM lines
                                           WHERE lines.is_empty)));

-- queue.submit_many, with idempotency keys

/* chamvi queue.submit_many */
INSERT INTO chamvi_idempotency_keys (digest,
               scope, key, run_id, expires_at)
SELECT given.digest, $1::TEXT AS anon_1, given.key, given.run_id, $2::TIMESTAMP WITH TIME ZONE AS anon_2
FROM unnest(CAST(
                   (SELECT $3::BYTEA[] AS anon_3) AS BYTEA[]),
       CAST(
              (SELECT $4::TEXT[] AS anon_4) AS TEXT[]),
       CAST(
              (SELECT $5::TEXT[] AS anon_5) AS TEXT[])) AS given(digest,
                                                             key, run_id)
ORDER BY given.digest ON CONFLICT (digest) DO
UPDATE
SET scope = excluded.scope, key = excluded.key, run_id = excluded.run_id,
                                  expires_at = excluded.expires_at
WHERE chamvi_idempotency_keys.expires_at <= $6::TIMESTAMP WITH TIME ZONE;

/* chamvi queue.submit_many */ WITH runs AS
  (SELECT given.id AS id, given.trigger AS trigger,
          coalesce(
                     (SELECT chamvi_idempotency_keys.run_id
                      FROM chamvi_idempotency_keys
                      WHERE chamvi_idempotency_keys.digest = given.digest), given.id) AS run_id
   FROM unnest(CAST(
                      (SELECT $1::TEXT[] AS anon_40) AS TEXT[]),
          CAST(
                 (SELECT $2::JSON[] AS anon_41) AS JSON[]),
          CAST(
                 (SELECT $3::BYTEA[] AS anon_42) AS BYTEA[])) AS given(id,
                                                                   trigger, digest)),
                                    inserted AS
  (INSERT INTO chamvi_runs (id,
                  agent, status, trigger, parent_id, is_child, attachment_ids, usage,
                  created_at, updated_at, concurrency_key, thread, output, error, waiting,
                  approval_id, wait_artifact_ids, option_digests, taint, claim_owner,
                  claim_expires_at, cancel_requested, conversation_scope_id, conversation_generation,
                  conversation_agent, conversation_channel, conversation_account, conversation_chat,
                  conversation_audience, conversation_text, started_at, finished_at, available_at, answer,
                  attempts, priority, labels, label_digests, ready_at, key_place, claim_floor) SELECT runs.id AS id,
                                                                                                      $4::TEXT AS anon_1,
                                                                                                      $5::TEXT AS anon_2,
                                                                                                      runs.trigger AS trigger,
                                                                                                      $6::TEXT AS anon_3,
                                                                                                      $7::BOOLEAN AS anon_4,
                                                                                                      $8::TEXT[] AS anon_5,
                                                                                                      $9::JSON AS anon_6,
                                                                                                      $10::TIMESTAMP WITH TIME ZONE AS anon_7,
                                                                                                                                       $11::TIMESTAMP WITH TIME ZONE AS anon_8,
                                                                                                                                                                        $12::TEXT AS anon_9,
                                                                                                                                                                        $13::TEXT AS anon_10,
                                                                                                                                                                        $14::JSON AS anon_11,
                                                                                                                                                                        $15::JSON AS anon_12,
                                                                                                                                                                        $16::JSON AS anon_13,
                                                                                                                                                                        $17::TEXT AS anon_14,
                                                                                                                                                                        $18::TEXT[] AS anon_15,
                                                                                                                                                                        $19::BYTEA[] AS anon_16,
                                                                                                                                                                        $20::JSON AS anon_17,
                                                                                                                                                                        $21::TEXT AS anon_18,
                                                                                                                                                                        $22::TIMESTAMP WITH TIME ZONE AS anon_19,
                                                                                                                                                                                                         $23::BOOLEAN AS anon_20,
                                                                                                                                                                                                         $24::TEXT AS anon_21,
                                                                                                                                                                                                         $25::INTEGER AS anon_22,
                                                                                                                                                                                                         $26::TEXT AS anon_23,
                                                                                                                                                                                                         $27::TEXT AS anon_24,
                                                                                                                                                                                                         $28::TEXT AS anon_25,
                                                                                                                                                                                                         $29::TEXT AS anon_26,
                                                                                                                                                                                                         $30::TEXT AS anon_27,
                                                                                                                                                                                                         $31::TEXT AS anon_28,
                                                                                                                                                                                                         $32::TIMESTAMP WITH TIME ZONE AS anon_29,
                                                                                                                                                                                                                                          $33::TIMESTAMP WITH TIME ZONE AS anon_30,
                                                                                                                                                                                                                                                                           $34::TIMESTAMP WITH TIME ZONE AS anon_31,
                                                                                                                                                                                                                                                                                                            $35::JSON AS anon_32,
                                                                                                                                                                                                                                                                                                            $36::INTEGER AS anon_33,
                                                                                                                                                                                                                                                                                                            $37::SMALLINT AS anon_34,
                                                                                                                                                                                                                                                                                                            $38::JSON AS anon_35,
                                                                                                                                                                                                                                                                                                            $39::BYTEA[] AS anon_36,
                                                                                                                                                                                                                                                                                                            $40::TIMESTAMP WITH TIME ZONE AS anon_37,
                                                                                                                                                                                                                                                                                                                                             $41::TEXT AS anon_38,
                                                                                                                                                                                                                                                                                                                                             $42::TIMESTAMP WITH TIME ZONE AS anon_39
   FROM runs
   WHERE runs.id = runs.run_id)
SELECT runs.id, runs.run_id
FROM runs
WHERE runs.id != runs.run_id;
