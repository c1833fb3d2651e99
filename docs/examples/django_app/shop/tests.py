from django.db import connection
from django.test import TestCase, TransactionTestCase

from shop.models import Order


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


class PublishingTest(TestCase):
    def test_an_order_is_published(self):
        Order.objects.create(product="tea")
        self.assertEqual(
            query("SELECT payload->>'op', payload->'new'->>'product' FROM stream_ring.pending('orders')"),
            [("INSERT", "tea")])


class ConsumingTest(TransactionTestCase):
    def setUp(self):
        query("SELECT stream_ring.reset_stream(stream) FROM stream_ring.streams")

    def test_the_consumer_gets_an_order(self):
        Order.objects.create(product="tea")
        self.assertEqual(
            query("SELECT payload->'new'->>'product' FROM stream_ring.consume('orders', 'search')"),
            [("tea",)])

    def test_the_consumer_starts_with_nothing(self):
        self.assertEqual(query("SELECT seq FROM stream_ring.consume('orders', 'search')"), [])
