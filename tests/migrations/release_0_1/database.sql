BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE api_keys (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	name TEXT NOT NULL,
	digest TEXT NOT NULL,
	hint TEXT NOT NULL,
	revoked_at DOUBLE,
	CONSTRAINT pk_api_keys PRIMARY KEY (id),
	CONSTRAINT uq_api_keys_digest UNIQUE (digest)
);
INSERT INTO "api_keys" VALUES('key-06636e482346d7cd686edfc7','default',1.7981751682086806297e+09,'first','3e638bdc990379e50dcaefaaea8af8ba7a4ea41b26bf2016a318176a5d7304ac','...-0.1',NULL);
CREATE TABLE checkpoints (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	job_id TEXT NOT NULL,
	name TEXT NOT NULL,
	step BIGINT NOT NULL,
	"key" TEXT NOT NULL,
	kind TEXT NOT NULL,
	base_id TEXT,
	final BOOLEAN NOT NULL,
	resumable BOOLEAN NOT NULL,
	files JSON NOT NULL,
	metrics JSON NOT NULL,
	CONSTRAINT pk_checkpoints PRIMARY KEY (id),
	CONSTRAINT fk_checkpoints_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE,
	CONSTRAINT uq_checkpoints_name UNIQUE (name)
);
INSERT INTO "checkpoints" VALUES('ftckpt_06636e485f59945c80b912bd','default',1.79817517203354167937e+09,'ftjob-06636e482f13c13142209e1b','ft:toy:default::3142209e1b',3,'jobs/ftjob-06636e482f13c13142209e1b/1-final','model',NULL,1,0,'[{"name": "config.json", "bytes": 2, "sha256": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"}, {"name": "model.safetensors", "bytes": 6400, "sha256": "9a8004311164156eabd9999c0bdde22b7fa8604773ed76ef5e0921ec3d8e9d45"}]','{"train_loss": 0.3333333333333333}');
INSERT INTO "checkpoints" VALUES('ftckpt_06636e4878f6dcc84906cb5a','default',1798175173.70402,'ftjob-06636e4863c91d040395138c','ft:toy:default::040395138c:ckpt-step-2',2,'jobs/ftjob-06636e4863c91d040395138c/1-2','model',NULL,0,1,'[{"name": "config.json", "bytes": 2, "sha256": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"}, {"name": "model.safetensors", "bytes": 6400, "sha256": "b72bf6e5d4541fee88eb42259d6c5819c97ec0b051fa7058c426860dcd1ab210"}]','{"train_loss": 0.5}');
CREATE TABLE events (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	job_id TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	level TEXT NOT NULL,
	message TEXT NOT NULL,
	data JSON NOT NULL,
	step BIGINT,
	CONSTRAINT fk_events_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "events" VALUES(1,'ftjob-06636e482f13c13142209e1b',1.79817516888914513588e+09,'info','Created ftjob-06636e482f13c13142209e1b. Waiting for a worker.','{"status": "queued"}',NULL);
INSERT INTO "events" VALUES(2,'ftjob-06636e482f13c13142209e1b',1.79817517104131746295e+09,'info','Started on worker-box-754ac3 (attempt 1).','{"status": "running"}',NULL);
INSERT INTO "events" VALUES(3,'ftjob-06636e482f13c13142209e1b',1.79817517181691026691e+09,'info','Loaded.','{"source": {"location": "/data/models/toy", "name": "toy"}}',NULL);
INSERT INTO "events" VALUES(4,'ftjob-06636e482f13c13142209e1b',1.79817517181691169736e+09,'info','Step 0/3: validation loss=2.0000','{"step": 0, "total_steps": 3, "valid_loss": 2.0}',0);
INSERT INTO "events" VALUES(5,'ftjob-06636e482f13c13142209e1b',1.79817517186476945878e+09,'info','Step 1/3: training loss=1.0005','{"step": 1, "total_steps": 3, "train_loss": 1.000522, "grad_norm": 1.0, "tokens_per_second": 100.0}',1);
INSERT INTO "events" VALUES(6,'ftjob-06636e482f13c13142209e1b',1.7981751718647716045e+09,'info','Step 2/3: training loss=0.5418','{"step": 2, "total_steps": 3, "train_loss": 0.541755, "grad_norm": 1.0, "tokens_per_second": 100.0}',2);
INSERT INTO "events" VALUES(7,'ftjob-06636e482f13c13142209e1b',1.79817517186477231977e+09,'info','Step 3/3: training loss=0.3771','{"step": 3, "total_steps": 3, "train_loss": 0.3771383333333333, "grad_norm": 1.0, "tokens_per_second": 100.0}',3);
INSERT INTO "events" VALUES(8,'ftjob-06636e482f13c13142209e1b',1.79817517186477255817e+09,'info','Step 3/3: validation loss=0.5000','{"step": 3, "total_steps": 3, "valid_loss": 0.5}',3);
INSERT INTO "events" VALUES(9,'ftjob-06636e482f13c13142209e1b',1.79817517203417778009e+09,'info','Saved step 3 as ft:toy:default::3142209e1b.','{"checkpoint_id": "ftckpt_06636e485f59945c80b912bd"}',NULL);
INSERT INTO "events" VALUES(10,'ftjob-06636e482f13c13142209e1b',1.79817517203417873376e+09,'info','The job has succeeded. Its model is ft:toy:default::3142209e1b.','{"status": "succeeded"}',NULL);
INSERT INTO "events" VALUES(11,'ftjob-06636e4863c91d040395138c',1.79817517231715703006e+09,'info','Created ftjob-06636e4863c91d040395138c. Waiting for a worker.','{"status": "queued"}',NULL);
INSERT INTO "events" VALUES(12,'ftjob-06636e4863c91d040395138c',1.79817517238356351857e+09,'info','Started on worker-box-754ac3 (attempt 1).','{"status": "running"}',NULL);
INSERT INTO "events" VALUES(13,'ftjob-06636e4863c91d040395138c',1.79817517312057662016e+09,'info','Loaded.','{"source": {"location": "/data/models/toy", "name": "toy"}}',NULL);
INSERT INTO "events" VALUES(14,'ftjob-06636e4863c91d040395138c',1.79817517312057757383e+09,'info','Step 0/3: validation loss=2.0000','{"step": 0, "total_steps": 3, "valid_loss": 2.0}',0);
INSERT INTO "events" VALUES(15,'ftjob-06636e4863c91d040395138c',1.79817517314122748374e+09,'info','Step 1/3: training loss=1.0005','{"step": 1, "total_steps": 3, "train_loss": 1.000522, "grad_norm": 1.0, "tokens_per_second": 100.0}',1);
INSERT INTO "events" VALUES(16,'ftjob-06636e4863c91d040395138c',1.7981751731412284374e+09,'info','Step 2/3: training loss=0.5418','{"step": 2, "total_steps": 3, "train_loss": 0.541755, "grad_norm": 1.0, "tokens_per_second": 100.0}',2);
INSERT INTO "events" VALUES(17,'ftjob-06636e4863c91d040395138c',1.79817517325776767729e+09,'info','Pausing once this step is done and saved.','{}',NULL);
INSERT INTO "events" VALUES(18,'ftjob-06636e4863c91d040395138c',1.79817517370442819593e+09,'info','Saved step 2 as ft:toy:default::040395138c:ckpt-step-2.','{"checkpoint_id": "ftckpt_06636e4878f6dcc84906cb5a"}',NULL);
INSERT INTO "events" VALUES(19,'ftjob-06636e4863c91d040395138c',1.79817517393742585182e+09,'info','Training has stopped. The job is paused.','{"status": "paused"}',NULL);
CREATE TABLE files (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	filename TEXT NOT NULL,
	purpose TEXT NOT NULL,
	bytes BIGINT NOT NULL,
	status TEXT NOT NULL,
	status_details TEXT,
	expires_at DOUBLE,
	CONSTRAINT pk_files PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('file-06636e48269f5b55647ce327','default',1.79817516830706095693e+09,'train.jsonl','fine-tune',376,'processed',NULL,NULL);
INSERT INTO "files" VALUES('file-06636e485eaba1c432917f5c','default',1.79817517203944611547e+09,'step_metrics.csv','fine-tune-results',148,'processed',NULL,NULL);
INSERT INTO "files" VALUES('file-06636e48626f659832d217e3','default',1.79817517222694039352e+09,'train.jsonl','fine-tune',376,'processed',NULL,NULL);
CREATE TABLE inferences (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	kind TEXT NOT NULL,
	model TEXT NOT NULL,
	models JSON NOT NULL,
	arguments JSON NOT NULL,
	wanted_until DOUBLE NOT NULL,
	worker_id TEXT,
	text TEXT NOT NULL,
	result JSON,
	error JSON,
	CONSTRAINT pk_inferences PRIMARY KEY (id)
);
CREATE TABLE job_inputs (
	job_id TEXT NOT NULL,
	input_id TEXT NOT NULL,
	CONSTRAINT pk_job_inputs PRIMARY KEY (job_id, input_id),
	CONSTRAINT fk_job_inputs_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "job_inputs" VALUES('ftjob-06636e482f13c13142209e1b','file-06636e48269f5b55647ce327');
INSERT INTO "job_inputs" VALUES('ftjob-06636e4863c91d040395138c','file-06636e48626f659832d217e3');
CREATE TABLE jobs (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	recipe JSON NOT NULL,
	name TEXT NOT NULL,
	suffix TEXT,
	labels JSON,
	idempotency_key TEXT,
	request_digest TEXT NOT NULL,
	made_by_retry BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	pause_requested BOOLEAN NOT NULL,
	attempt BIGINT NOT NULL,
	crashes BIGINT NOT NULL,
	worker_id TEXT,
	lease_expires_at DOUBLE,
	started_at DOUBLE,
	finished_at DOUBLE,
	error JSON,
	resolved_hyperparameters JSON,
	revision TEXT,
	memory JSON,
	total_steps BIGINT,
	step BIGINT NOT NULL,
	trained_tokens BIGINT,
	progress JSON,
	latest_metrics JSON NOT NULL,
	estimated_finish DOUBLE,
	result_file_id TEXT,
	CONSTRAINT pk_jobs PRIMARY KEY (id),
	CONSTRAINT uq_jobs_name UNIQUE (name),
	CONSTRAINT uq_jobs_project_idempotency_key UNIQUE (project, idempotency_key)
);
INSERT INTO "jobs" VALUES('ftjob-06636e482f13c13142209e1b','default',1.79817516887987518311e+09,'{"model": {"name": "toy", "origin": "folder", "weights": "toy", "weights_name": "toy", "revision": null, "adapter": null, "is_reward_model": false}, "training_file": "file-06636e48269f5b55647ce327", "validation_file": null, "method": "supervised", "hyperparameters": {"n_epochs": null, "max_steps": 3, "batch_size": null, "max_seq_len": null, "learning_rate": null, "learning_rate_multiplier": null, "lr_schedule": null, "warmup_ratio": null, "weight_decay": null, "max_grad_norm": null, "eval_interval": null, "eval_samples": null, "checkpoint_interval": null, "resumable": true, "lora": null, "optimizer_state": null, "beta": null, "group_size": null, "max_new_tokens": null, "temperature": null, "top_p": null}, "columns": {}, "grader": null, "grader_models": {}, "seed": 1}','ft:toy:default::3142209e1b',NULL,NULL,NULL,'b61eaf8792f5bfa29834e691143221675e66eb0ecf71a253ee72f31c065eddff',0,'succeeded',0,1,0,NULL,NULL,1.79817517103965950012e+09,1.79817517202513146401e+09,NULL,'{"n_epochs": null, "max_steps": 3, "batch_size": 4, "max_seq_len": null, "learning_rate": null, "learning_rate_multiplier": null, "lr_schedule": null, "warmup_ratio": null, "weight_decay": null, "max_grad_norm": null, "eval_interval": null, "eval_samples": null, "checkpoint_interval": null, "resumable": true, "lora": null, "optimizer_state": null, "beta": null, "group_size": null, "max_new_tokens": null, "temperature": null, "top_p": null}','toy-revision','{"device": "cpu"}',3,3,30,NULL,'{"valid_loss": 0.5, "train_loss": 0.3771383333333333, "grad_norm": 1.0, "tokens_per_second": 100.0}',NULL,'file-06636e485eaba1c432917f5c');
INSERT INTO "jobs" VALUES('ftjob-06636e4863c91d040395138c','default',1.7981751723160233498e+09,'{"model": {"name": "toy", "origin": "folder", "weights": "toy", "weights_name": "toy", "revision": null, "adapter": null, "is_reward_model": false}, "training_file": "file-06636e48626f659832d217e3", "validation_file": null, "method": "supervised", "hyperparameters": {"n_epochs": null, "max_steps": 3, "batch_size": null, "max_seq_len": null, "learning_rate": null, "learning_rate_multiplier": null, "lr_schedule": null, "warmup_ratio": null, "weight_decay": null, "max_grad_norm": null, "eval_interval": null, "eval_samples": null, "checkpoint_interval": null, "resumable": true, "lora": null, "optimizer_state": null, "beta": null, "group_size": null, "max_new_tokens": null, "temperature": null, "top_p": null}, "columns": {}, "grader": null, "grader_models": {}, "seed": 1}','ft:toy:default::040395138c',NULL,NULL,NULL,'c7b7a8a4da5c4f932d8a799b9013211d2800772615db4275a40975593ef8e3fd',0,'paused',0,1,0,NULL,NULL,1.79817517238309144975e+09,NULL,NULL,'{"n_epochs": null, "max_steps": 3, "batch_size": 4, "max_seq_len": null, "learning_rate": null, "learning_rate_multiplier": null, "lr_schedule": null, "warmup_ratio": null, "weight_decay": null, "max_grad_norm": null, "eval_interval": null, "eval_samples": null, "checkpoint_interval": null, "resumable": true, "lora": null, "optimizer_state": null, "beta": null, "group_size": null, "max_new_tokens": null, "temperature": null, "top_p": null}','toy-revision','{"device": "cpu"}',3,2,20,NULL,'{"valid_loss": 2.0, "train_loss": 0.541755, "grad_norm": 1.0, "tokens_per_second": 100.0}',NULL,NULL);
CREATE TABLE metrics (
	job_id TEXT NOT NULL,
	step BIGINT NOT NULL,
	loss DOUBLE,
	grad_norm DOUBLE,
	landmark BOOLEAN NOT NULL,
	peak BOOLEAN NOT NULL,
	"values" JSON NOT NULL,
	CONSTRAINT pk_metrics PRIMARY KEY (job_id, step),
	CONSTRAINT fk_metrics_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "metrics" VALUES('ftjob-06636e482f13c13142209e1b',0,NULL,NULL,1,0,'{"valid_loss": 2.0}');
INSERT INTO "metrics" VALUES('ftjob-06636e482f13c13142209e1b',1,1.000522,1.0,0,0,'{"train_loss": 1.000522, "grad_norm": 1.0, "tokens_per_second": 100.0}');
INSERT INTO "metrics" VALUES('ftjob-06636e482f13c13142209e1b',2,0.541755,1.0,0,0,'{"train_loss": 0.541755, "grad_norm": 1.0, "tokens_per_second": 100.0}');
INSERT INTO "metrics" VALUES('ftjob-06636e482f13c13142209e1b',3,3.7713833333333329767e-01,1.0,1,0,'{"train_loss": 0.3771383333333333, "grad_norm": 1.0, "tokens_per_second": 100.0, "valid_loss": 0.5}');
INSERT INTO "metrics" VALUES('ftjob-06636e4863c91d040395138c',0,NULL,NULL,1,0,'{"valid_loss": 2.0}');
INSERT INTO "metrics" VALUES('ftjob-06636e4863c91d040395138c',1,1.000522,1.0,0,0,'{"train_loss": 1.000522, "grad_norm": 1.0, "tokens_per_second": 100.0}');
INSERT INTO "metrics" VALUES('ftjob-06636e4863c91d040395138c',2,0.541755,1.0,0,0,'{"train_loss": 0.541755, "grad_norm": 1.0, "tokens_per_second": 100.0}');
CREATE TABLE misfits (
	job_id TEXT NOT NULL,
	worker_id TEXT NOT NULL,
	CONSTRAINT pk_misfits PRIMARY KEY (job_id, worker_id),
	CONSTRAINT fk_misfits_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE samples (
	job_id TEXT NOT NULL,
	step BIGINT NOT NULL,
	samples JSON NOT NULL,
	CONSTRAINT pk_samples PRIMARY KEY (job_id, step),
	CONSTRAINT fk_samples_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "samples" VALUES('ftjob-06636e482f13c13142209e1b',0,'[{"prompt": "Say 0.", "reply": "What?", "reward": null}]');
INSERT INTO "samples" VALUES('ftjob-06636e482f13c13142209e1b',3,'[{"prompt": "Say 0.", "reply": "0!", "reward": null}]');
INSERT INTO "samples" VALUES('ftjob-06636e4863c91d040395138c',0,'[{"prompt": "Say 0.", "reply": "What?", "reward": null}]');
CREATE TABLE uploads (
	id TEXT NOT NULL,
	project TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	filename TEXT NOT NULL,
	bytes BIGINT NOT NULL,
	status TEXT NOT NULL,
	parts JSON NOT NULL,
	expires_at DOUBLE NOT NULL,
	file_lifetime BIGINT,
	file_id TEXT,
	CONSTRAINT pk_uploads PRIMARY KEY (id)
);
CREATE TABLE workers (
	id TEXT NOT NULL,
	hostname TEXT NOT NULL,
	device TEXT NOT NULL,
	machine JSON NOT NULL,
	started_at DOUBLE NOT NULL,
	last_seen_at DOUBLE NOT NULL,
	alive_until DOUBLE NOT NULL,
	warm_project TEXT,
	warm_model TEXT,
	CONSTRAINT pk_workers PRIMARY KEY (id)
);
CREATE INDEX ix_files_project_id ON files (project, id);
CREATE INDEX ix_files_status ON files (status);
CREATE INDEX ix_jobs_project_id ON jobs (project, id);
CREATE INDEX ix_jobs_request_digest ON jobs (request_digest);
CREATE INDEX ix_jobs_status_id ON jobs (status, id);
CREATE INDEX ix_checkpoints_base_id ON checkpoints (base_id);
CREATE INDEX ix_checkpoints_job_id ON checkpoints (job_id);
CREATE INDEX ix_events_job_id_id ON events (job_id, id);
CREATE INDEX ix_job_inputs_input_id ON job_inputs (input_id);
CREATE INDEX ix_metrics_outline ON metrics (job_id, step, loss, grad_norm, landmark, peak);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',19);
COMMIT;
