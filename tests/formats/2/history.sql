BEGIN TRANSACTION;
CREATE TABLE jobs (
        user_key TEXT NOT NULL, id TEXT NOT NULL, user TEXT NOT NULL, state TEXT NOT NULL,
        device TEXT NOT NULL, kernel TEXT NOT NULL, detached INTEGER NOT NULL,
        submitted REAL NOT NULL, ended REAL, fraction REAL NOT NULL, device_seconds REAL NOT NULL,
        reason TEXT NOT NULL, outcome TEXT NOT NULL,
        UNIQUE (id, user_key)
    );
INSERT INTO "jobs" VALUES('anonymous','159c64838b6a3643','anonymous','running','sycl:0','churn',1,1.79838085411648750306e+09,NULL,0.5725,2.92374620999908074736e-01,'','');
CREATE TABLE usage (
        user_key TEXT NOT NULL, day INTEGER NOT NULL, user TEXT NOT NULL, jobs INTEGER NOT NULL,
        failed_jobs INTEGER NOT NULL, device_seconds REAL NOT NULL,
        PRIMARY KEY (user_key, day)
    ) WITHOUT ROWID;
CREATE INDEX jobs_by_end ON jobs (ended);
CREATE INDEX jobs_by_user ON jobs (user_key, ended);
COMMIT;
PRAGMA user_version = 2;
