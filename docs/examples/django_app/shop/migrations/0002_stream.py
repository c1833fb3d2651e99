from django.contrib.postgres.operations import CreateExtension
from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [
        CreateExtension("stream_ring"),
        migrations.RunSQL(
            "SELECT stream_ring.create_stream('orders', retention_seconds => '7 days', max_bytes => '64MB')",
            reverse_sql="SELECT stream_ring.drop_stream('orders')"),
        migrations.RunSQL(
            "SELECT stream_ring.create_consumer('orders', 'search')",
            reverse_sql="SELECT stream_ring.drop_consumer('orders', 'search')"),
        migrations.RunSQL(
            "SELECT stream_ring.capture_table('shop_order', 'orders', exclude => '{card}')",
            reverse_sql="SELECT stream_ring.drop_capture('shop_order', 'orders')"),
    ]
