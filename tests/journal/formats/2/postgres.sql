CREATE TABLE sekisho_runs (
        id TEXT PRIMARY KEY, thread TEXT NOT NULL, start BIGINT NOT NULL, stop BIGINT NOT NULL,
        started DOUBLE PRECISION NOT NULL, status TEXT NOT NULL, info TEXT NOT NULL, UNIQUE (thread, start));
CREATE INDEX sekisho_runs_by_age ON sekisho_runs (started, id);
CREATE TABLE sekisho_entries (
        thread TEXT NOT NULL, position BIGINT NOT NULL, checksum BIGINT NOT NULL, entry TEXT NOT NULL,
        PRIMARY KEY (thread, position));
CREATE TABLE sekisho_format AS SELECT 2 AS version;
