BEGIN TRANSACTION;
CREATE TABLE jobs (
        user_key TEXT NOT NULL, id TEXT NOT NULL, user TEXT NOT NULL, state TEXT NOT NULL,
        device TEXT NOT NULL, kernel TEXT NOT NULL, detached INTEGER NOT NULL,
        submitted REAL NOT NULL, ended REAL, fraction REAL NOT NULL, device_seconds REAL NOT NULL,
        reason TEXT NOT NULL, outcome TEXT NOT NULL,
        UNIQUE (id, user_key)
    );
INSERT INTO "jobs" VALUES('ada-01','a','ada','finished','cuda:0','k',1,1.0,2.0,1.0,1.5,'','{"report":{"slices":7,"longest_slice_seconds":0.02,"device_seconds":1.5,"queue_seconds":0.1,"local_size":[64],"notes":["a note"],"device":"cuda:0"},"stored":[{"array":0,"name":"out","layout":{"kind":"u","item_size":1,"shape":[4]},"description":"\"|u1\""}],"output":"hi\n"}');
INSERT INTO "jobs" VALUES('ada-01','b','ada','failed','cuda:0','k',0,3.0,4.0,0.5,2.0,'TIME_LIMIT','{"message":"Out of time.","details":{"limit":2}}');
INSERT INTO "jobs" VALUES('ada-01','c','ada','running','cuda:0','k',0,5.0,NULL,0.1,0.5,'','');
CREATE TABLE usage (
        user_key TEXT NOT NULL, day INTEGER NOT NULL, user TEXT NOT NULL, jobs INTEGER NOT NULL,
        failed_jobs INTEGER NOT NULL, device_seconds REAL NOT NULL,
        PRIMARY KEY (user_key, day)
    ) WITHOUT ROWID;
INSERT INTO "usage" VALUES('ada-01',0,'ada',2,1,3.5);
CREATE INDEX jobs_by_end ON jobs (ended);
COMMIT;
PRAGMA user_version = 1;
