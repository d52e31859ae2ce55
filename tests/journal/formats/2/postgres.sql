CREATE TABLE sekisho_runs (
        id TEXT PRIMARY KEY, thread TEXT NOT NULL, start BIGINT NOT NULL, stop BIGINT NOT NULL,
        started DOUBLE PRECISION NOT NULL, status TEXT NOT NULL, info TEXT NOT NULL, UNIQUE (thread, start));
CREATE INDEX sekisho_runs_by_age ON sekisho_runs (started, id);
CREATE TABLE sekisho_entries (
        thread TEXT NOT NULL, position BIGINT NOT NULL, checksum BIGINT NOT NULL, entry TEXT NOT NULL,
        PRIMARY KEY (thread, position));
CREATE TABLE sekisho_metadata (
        run TEXT NOT NULL, tag TEXT NOT NULL, run_started DOUBLE PRECISION NOT NULL, PRIMARY KEY (run, tag));
CREATE INDEX sekisho_metadata_by_tag ON sekisho_metadata (tag, run_started, run);
CREATE TABLE sekisho_questions (
        thread TEXT NOT NULL, position BIGINT NOT NULL, run TEXT NOT NULL, role TEXT NOT NULL,
        asked DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, PRIMARY KEY (thread, position));
CREATE INDEX sekisho_questions_by_role ON sekisho_questions (role, asked, thread, position, expires, run);
CREATE TABLE sekisho_chunks (
        thread TEXT NOT NULL, digest BYTEA NOT NULL, position BIGINT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (thread, digest));
CREATE TABLE sekisho_checkpoints (
        thread TEXT PRIMARY KEY, position BIGINT NOT NULL, checksum BIGINT NOT NULL, data BYTEA NOT NULL);
CREATE TABLE sekisho_format AS SELECT 2 AS version;
