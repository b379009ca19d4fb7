"""The state's format. Every later release must open what this one writes: see `migrations`."""

import sqlalchemy as sql

STATE_VERSION = 2
DIGEST = sql.String(64)

schema = sql.MetaData()

versions = sql.Table(
    "oodguard_version",
    schema,
    sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
)

revisions = sql.Table(
    "oodguard_revisions",
    schema,
    sql.Column("bundle_digest", DIGEST, primary_key=True),  # or another key of `histories`
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("created_at", sql.String(40), nullable=False),
    sql.Column("source", sql.String(40), nullable=False),
    sql.Column("threshold", sql.Double, nullable=False),
    sql.Column("reject_rate", sql.Double, nullable=False),
    sql.Column("confidence", sql.Double),
    sql.Column("by_hand", sql.Boolean, nullable=False),
    sql.Column("class_counts", sql.JSON),
    sql.Column("scores", sql.LargeBinary, nullable=False),
    sql.Column("group_count", sql.Integer),
    sql.Column("answers", sql.LargeBinary),
    sql.Column("max_error", sql.Double),
    sql.Column("min_confidence", sql.Double),
    sql.Column("lessons", sql.LargeBinary),
    sql.Column("taught_score_key", DIGEST),
    sql.Column("embeddings_key", DIGEST),
)

packed_arrays = sql.Table(
    "oodguard_packed_arrays",
    schema,
    sql.Column("key", DIGEST, primary_key=True),
    sql.Column("content", sql.LargeBinary, nullable=False),
)

taught_examples = sql.Table(
    "oodguard_taught_examples",
    schema,
    sql.Column("id", sql.String(16), primary_key=True),
    sql.Column("name", sql.Text, nullable=False),
    sql.Column("png", sql.LargeBinary, nullable=False),
)

swaps = sql.Table(
    "oodguard_swaps",
    schema,
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("created_at", sql.String(40), nullable=False),
    sql.Column("started_digest", DIGEST, nullable=False),
    sql.Column("folder", sql.Text),
    sql.Column("bundle_digest", DIGEST, nullable=False),
    sql.Column("shipped_name", sql.Text),
    sql.Column("models_path", sql.Text),
)

histories = sql.Table(
    "oodguard_histories",
    schema,
    sql.Column("key", DIGEST, primary_key=True),
    sql.Column("service", sql.Text, nullable=False),
    sql.Column("bundle_digest", DIGEST, nullable=False),
    sql.UniqueConstraint("service", "bundle_digest"),
)

shipped_copies = sql.Table(
    "oodguard_shipped_copies",
    schema,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("bundle_digest", DIGEST, nullable=False),
    sql.Column("archive", sql.LargeBinary, nullable=False),
)

kept_images = sql.Table(
    "oodguard_kept_images",
    schema,
    sql.Column("id", sql.BigInteger().with_variant(sql.Integer, "sqlite"), primary_key=True),
    sql.Column("bundle_digest", DIGEST, nullable=False),
    sql.Column("pixel_digest", sql.String(16), nullable=False),
    sql.Column("seen_at", sql.Double, nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False),
    sql.Column("name", sql.Text, nullable=False),
    sql.Column("score", sql.Double, nullable=False),
    sql.Column("predicted", sql.Integer, nullable=False),
    sql.Column("rejected", sql.Boolean, nullable=False),
    sql.Column("sampled", sql.Boolean, nullable=False),
    sql.Column("labelled", sql.Boolean, nullable=False, default=False),
    sql.Column("label", sql.Text),
    sql.Column("embedding", sql.LargeBinary, nullable=False),
    sql.Column("png", sql.LargeBinary, nullable=False),
    sql.Column("reason", sql.String(20)),  # why an accepted image is in the queue
    sql.Column("priority", sql.Double),
    # Else SQLite reuses ids, and a label could land on another image than the one shown.
    sqlite_autoincrement=True,
)
