from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_stream")]
    operations = [
        migrations.RenameField("Order", "item", "product"),
        migrations.RemoveField("Order", "card"),
        migrations.AddField("Order", "paid", models.BooleanField(default=False)),
    ]
