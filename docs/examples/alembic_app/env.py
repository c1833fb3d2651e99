import sqlalchemy as sa
from alembic import context

metadata = sa.MetaData()
sa.Table(
    "orders", metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("item", sa.Text),
    sa.Column("paid", sa.Boolean, nullable=False, server_default="false"))


def include_name(name, type_, parent_names):
    return not (type_ == "schema" and name in ("streams", "stream_ring", "stream_ring_internal"))


with sa.create_engine(context.config.get_main_option("sqlalchemy.url")).connect() as connection:
    context.configure(connection=connection, target_metadata=metadata,
                      include_schemas=True, include_name=include_name)
    with context.begin_transaction():
        context.run_migrations()
