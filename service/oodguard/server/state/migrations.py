"""Bringing a store of any earlier format up to the one in `tables`.

A new format may add tables and nullable columns: declare them in `tables` and raise STATE_VERSION.
Running replicas of the earlier release go on working with such a store.
"""

import sqlalchemy as sql

from oodguard.errors import StateError
from oodguard.server.state.tables import STATE_VERSION, schema, versions

POSTGRESQL_LOCK = 0x00D6A2D


def is_current(connection: sql.Connection) -> bool:
    """This only reads, so a role that may not change the schema can use an up-to-date store."""
    if not sql.inspect(connection).has_table(versions.name):
        return False
    found = connection.scalar(sql.select(sql.func.max(versions.c.version))) or 0
    if found > STATE_VERSION:
        raise StateError(
            f"The state store has format {found}, and this oodguard reads format "
            f"{STATE_VERSION}: upgrade oodguard."
        )
    return found == STATE_VERSION


def migrate(connection: sql.Connection) -> None:
    """Add what is missing, in one transaction. Replicas that start together take turns."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(POSTGRESQL_LOCK)))
    if is_current(connection):
        return
    schema.create_all(connection)
    inspector = sql.inspect(connection)
    for table in schema.sorted_tables:
        present = {column["name"] for column in inspector.get_columns(table.name)}
        for column in table.columns:
            if column.name not in present:
                definition = sql.schema.CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
    connection.execute(versions.insert().values(version=STATE_VERSION))
