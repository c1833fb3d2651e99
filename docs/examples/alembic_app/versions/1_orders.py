import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade():
    op.create_table("orders", sa.Column("id", sa.Integer, primary_key=True), sa.Column("item", sa.Text))
    op.execute("CREATE EXTENSION IF NOT EXISTS stream_ring")
    op.execute("SELECT stream_ring.create_stream('orders', retention_seconds => '7 days', max_bytes => '64MB')")
    op.execute("SELECT stream_ring.create_consumer('orders', 'search')")
    op.execute("SELECT stream_ring.capture_table('orders', 'orders')")


def downgrade():
    op.drop_table("orders")
    op.execute("SELECT stream_ring.drop_stream('orders')")
