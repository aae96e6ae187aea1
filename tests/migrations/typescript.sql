-- The tables that @chamvi/store-db 0.4 and 0.5 create.
CREATE TABLE migrations (
    id serial CONSTRAINT "PK_8c82d7f526340ab734260ea46be" PRIMARY KEY,
    "timestamp" bigint NOT NULL, name varchar NOT NULL);
INSERT INTO migrations ("timestamp", name) VALUES
    (1792195200000, 'Init1792195200000'), (1792368000000, 'Artifacts1792368000000'),
    (1792454400000, 'IdempotencyScope1792454400000'), (1792540800000, 'KvKeyCollation1792540800000'),
    (1792627200000, 'AgentRevisions1792627200000'), (1792713600000, 'ConversationsRunTaint1792713600000');

CREATE TABLE chamvi_runs (
    id varchar(128) COLLATE "C" CONSTRAINT "PK_a2178a599d194316d8202924a52" PRIMARY KEY,
    agent varchar(64) NOT NULL, status varchar(16) NOT NULL, trigger jsonb NOT NULL,
    concurrency_key varchar(255), thread varchar(255), output jsonb, error jsonb, usage jsonb NOT NULL,
    waiting jsonb, claim_owner varchar(255), claim_expires_at timestamptz, cancel_requested boolean,
    created_at timestamptz NOT NULL, updated_at timestamptz NOT NULL, started_at timestamptz,
    finished_at timestamptz, conversation_scope_id varchar(64), conversation_generation integer,
    conversation_agent text, conversation_channel text, conversation_account text, conversation_chat text,
    conversation_audience text, conversation_text text, taint jsonb);
CREATE INDEX "IDX_ff7160783f3efb05a7092227e0" ON chamvi_runs (status, created_at, id);
CREATE INDEX "IDX_d45da2a6da9f1ffa9a258362e5" ON chamvi_runs (agent, status, concurrency_key);
CREATE INDEX "IDX_f52e3d9f9a700e00b702168225" ON chamvi_runs (conversation_scope_id);

CREATE TABLE chamvi_conversations (
    id varchar(64) COLLATE "C" CONSTRAINT "PK_d70b087b46b044fb4d5ff1b20be" PRIMARY KEY,
    agent text COLLATE "C" NOT NULL, channel text COLLATE "C" NOT NULL, account text COLLATE "C" NOT NULL,
    chat text COLLATE "C" NOT NULL, audience text COLLATE "C" NOT NULL, generation integer NOT NULL,
    active_run_id varchar(128) CONSTRAINT "FK_ef8111d766fe466a3b307675e08" REFERENCES chamvi_runs,
    snapshot_messages jsonb, snapshot_item_ids text[], snapshot_note_keys text[],
    snapshot_created_at timestamptz, snapshot_omitted integer);
ALTER TABLE chamvi_runs ADD CONSTRAINT "FK_f52e3d9f9a700e00b7021682252"
    FOREIGN KEY (conversation_scope_id) REFERENCES chamvi_conversations;

CREATE TABLE chamvi_steps (
    seq bigserial CONSTRAINT "PK_dbba1edf4658fb65f51ca470e85" PRIMARY KEY,
    run_id varchar(128) NOT NULL, step_index integer NOT NULL, kind varchar(8) NOT NULL, name varchar(255),
    input jsonb, output jsonb, error jsonb, started_at timestamptz NOT NULL, finished_at timestamptz NOT NULL);
CREATE INDEX "IDX_520ee8478aecbdd2416de5c891" ON chamvi_steps (run_id, step_index);

CREATE TABLE chamvi_checkpoints (
    run_id varchar(128) CONSTRAINT "PK_d0549bdaf44100277f3573561cb" PRIMARY KEY,
    step_index integer NOT NULL, messages jsonb NOT NULL, finish_reason varchar(64),
    created_at timestamptz NOT NULL,
    conversation_scope_id varchar(64) CONSTRAINT "FK_a7fd19281c5f361dc8473323752" REFERENCES chamvi_conversations,
    conversation_generation integer);
CREATE INDEX "IDX_a7fd19281c5f361dc847332375" ON chamvi_checkpoints (conversation_scope_id);

CREATE TABLE chamvi_idempotency_keys (
    scope varchar(1024), key varchar(512), run_id varchar(128) NOT NULL, expires_at timestamptz NOT NULL,
    CONSTRAINT "PK_2627332526e8e1c262f044d0cb8" PRIMARY KEY (scope, key));
CREATE INDEX "IDX_4a19fe98858eeb058da8a23da5" ON chamvi_idempotency_keys (expires_at);

CREATE TABLE chamvi_locks (
    key varchar(512) CONSTRAINT "PK_836a0a3a636b596077033fda072" PRIMARY KEY,
    owner varchar(255) NOT NULL, expires_at timestamptz NOT NULL);
CREATE INDEX "IDX_c56298596772b49f21f447b0c1" ON chamvi_locks (expires_at);

CREATE TABLE chamvi_effects (key varchar(512) CONSTRAINT "PK_7fb2e468cabe232a81c1b268f34" PRIMARY KEY, result jsonb);

CREATE TABLE chamvi_kv (
    agent varchar(64), key varchar(512) COLLATE "C", value jsonb NOT NULL,
    CONSTRAINT "PK_d233cd69d8b336316095d52d725" PRIMARY KEY (agent, key));

CREATE TABLE chamvi_docs (
    agent varchar(64), collection varchar(255), id varchar(255), doc jsonb NOT NULL,
    CONSTRAINT "PK_4295fefb3d07b2b59edd03bb7e5" PRIMARY KEY (agent, collection, id));
CREATE INDEX "IDX_chamvi_docs_doc_gin" ON chamvi_docs USING gin (doc);

CREATE TABLE chamvi_artifacts (
    id varchar(128) COLLATE "C" CONSTRAINT "PK_3bb29abbf8721c61b09142bd6ce" PRIMARY KEY,
    run_id varchar(128) NOT NULL, agent varchar(64) NOT NULL, media_type text NOT NULL, filename text,
    size integer NOT NULL, data bytea NOT NULL, created_at timestamptz NOT NULL);
CREATE INDEX "IDX_ff9ed484c27b76465c2b54f7cf" ON chamvi_artifacts (run_id);

CREATE TABLE chamvi_agent_revisions (
    agent varchar(64) COLLATE "C" CONSTRAINT "PK_d355b7063fb6b3201e6d588b511" PRIMARY KEY,
    hash varchar(128) NOT NULL, changed_at timestamptz NOT NULL);

CREATE TABLE chamvi_conversation_items (
    seq bigserial CONSTRAINT "PK_f777143245b3b360dfbe02a1bc1" PRIMARY KEY,
    scope_id varchar(64) COLLATE "C" NOT NULL
        CONSTRAINT "FK_8252e57feb07d3d5c100772ca68" REFERENCES chamvi_conversations,
    generation integer NOT NULL, id text COLLATE "C" NOT NULL,
    run_id varchar(128) COLLATE "C" NOT NULL CONSTRAINT "FK_e3edf09ee4749bad2d7b394c830" REFERENCES chamvi_runs,
    created_at timestamptz NOT NULL, role text NOT NULL, text text NOT NULL, status text NOT NULL,
    effect_key text, target_channel text, target_address text);
CREATE UNIQUE INDEX "IDX_e33a156ff38559b5139e6a73ae" ON chamvi_conversation_items (scope_id, generation, id);
CREATE INDEX "IDX_d53928fda61d11e44f785eb2a6" ON chamvi_conversation_items (scope_id, generation, created_at, seq);
CREATE INDEX "IDX_e3edf09ee4749bad2d7b394c83" ON chamvi_conversation_items (run_id);

CREATE TABLE chamvi_conversation_notes (
    scope_id varchar(64) COLLATE "C" CONSTRAINT "FK_c2faa5ef0df1ac2535bb888e088" REFERENCES chamvi_conversations,
    generation integer, key text COLLATE "C", text text NOT NULL,
    run_id varchar(128) COLLATE "C" NOT NULL CONSTRAINT "FK_08699555ad0212cc26e73325b75" REFERENCES chamvi_runs,
    tool_call_id text NOT NULL, step_index integer NOT NULL, created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL, expires_at timestamptz,
    CONSTRAINT "PK_ff451484f567e3a78070456dc53" PRIMARY KEY (scope_id, generation, key));
CREATE INDEX "IDX_cce05651783379a393713278e1" ON chamvi_conversation_notes (expires_at);
CREATE INDEX "IDX_08699555ad0212cc26e73325b7" ON chamvi_conversation_notes (run_id);

CREATE TABLE chamvi_conversation_operations (
    scope_id varchar(64) COLLATE "C" CONSTRAINT "FK_94f96115d14b407087799db2081" REFERENCES chamvi_conversations,
    generation integer, id text COLLATE "C",
    run_id varchar(128) COLLATE "C" NOT NULL CONSTRAINT "FK_9490b26a059a1d8b50e8c1b0e25" REFERENCES chamvi_runs,
    input_hash text NOT NULL, kind text NOT NULL, key text COLLATE "C" NOT NULL, removed boolean,
    created_at timestamptz NOT NULL,
    CONSTRAINT "PK_af30e6589f62e346f814c64cdde" PRIMARY KEY (scope_id, generation, id));
CREATE INDEX "IDX_d962118bd5f7480e89f678bd32" ON chamvi_conversation_operations (scope_id, created_at, id);
CREATE INDEX "IDX_9490b26a059a1d8b50e8c1b0e2" ON chamvi_conversation_operations (run_id);
