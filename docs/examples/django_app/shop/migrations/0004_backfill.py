from django.db import migrations


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("shop", "0003_fields")]
    operations = [
        migrations.RunSQL("CALL stream_ring.backfill('shop_order', 'orders')", reverse_sql=migrations.RunSQL.noop),
    ]
