from django.db import models


class Order(models.Model):
    product = models.TextField()
    paid = models.BooleanField(default=False)
