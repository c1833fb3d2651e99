import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade():
    op.add_column("orders", sa.Column("paid", sa.Boolean, nullable=False, server_default="false"))
    with op.get_context().autocommit_block():
        op.execute("CALL stream_ring.backfill('orders', 'orders')")


def downgrade():
    op.drop_column("orders", "paid")
