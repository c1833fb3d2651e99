# Queries for prometheus-sql-exporter.  Each becomes the gauge sql_<name>, with
# one series per value, told apart by the label "col".
jobs:
  - name: stream_ring
    interval: 15s
    # One connection per database that has streams, as a member of pg_monitor.
    # The settings are in the address because the exporter reconnects now and
    # then, and runs startup_sql only on its first connection.
    connections:
      - "postgres://stream_monitor@localhost/postgres?sslmode=disable&connect_timeout=5\
        &statement_timeout=30s&lock_timeout=5s&search_path=pg_catalog&default_transaction_deferrable=off"
    queries:
      - name: stream_ring_depth
        help: What each stream holds, and the backlog of its slowest consumer.
        labels: [stream]
        values: [events, bytes, resident_bytes, fill_ratio, backlog_events, backlog_bytes,
                 publish_rate, peak_bytes_per_second, effective_retention_seconds, blocked]
        allow_zero_rows: true
        query: |
          SELECT stream, events, bytes, resident_bytes, fill_ratio, backlog_events, backlog_bytes,
                 publish_rate, peak_bytes_per_second,
                 coalesce(extract(epoch FROM effective_retention), 'NaN') AS effective_retention_seconds,
                 (blocking_pid IS NOT NULL)::integer AS blocked
          FROM stream_ring.depth
          WHERE stream !~ '^_soak_'

      - name: stream_ring_stream
        help: Each stream's bounds, and its counters.
        labels: [stream]
        values: [max_bytes, retention_seconds, max_delivery_seconds, published_events, published_bytes,
                 evicted_by_age, evicted_by_size, dropped_events, rejected_events]
        allow_zero_rows: true
        query: |
          SELECT stream, max_bytes, retention_seconds,
                 coalesce(max_delivery_seconds, 'NaN') AS max_delivery_seconds,
                 published_events, published_bytes, evicted_by_age, evicted_by_size,
                 dropped_events, rejected_events
          FROM stream_ring.streams
          WHERE stream !~ '^_soak_'

      - name: stream_ring_consumer
        help: Each consumer's lag, delivery age and loss.  No consumer means the callers of read.
        labels: [stream, consumer]
        values: [lag_events, lag_bytes, delivery_age_seconds, drain_rate, time_to_loss_seconds, lost_events,
                 ready_age_seconds, held_age_seconds]
        allow_zero_rows: true
        query: |
          SELECT stream, coalesce(consumer, '') AS consumer,
                 coalesce(lag_events::numeric, 'NaN') AS lag_events,
                 coalesce(lag_bytes::numeric, 'NaN') AS lag_bytes,
                 coalesce(extract(epoch FROM delivery_age), 'NaN') AS delivery_age_seconds,
                 coalesce(drain_rate, 'NaN') AS drain_rate,
                 coalesce(extract(epoch FROM time_to_loss), 'NaN') AS time_to_loss_seconds,
                 lost_events,
                 coalesce(extract(epoch FROM ready_age), 'NaN') AS ready_age_seconds,
                 coalesce(extract(epoch FROM held_age), 'NaN') AS held_age_seconds
          FROM stream_ring.delivery_age
          WHERE stream !~ '^_soak_'

      - name: stream_ring_alert
        help: The rows of stream_ring.alerts.
        labels: [stream, consumer, alert, responder]
        values: [firing]
        allow_zero_rows: true
        query: |
          SELECT stream, coalesce(consumer, '') AS consumer, alert,
                 coalesce(responder, '') AS responder, 1 AS firing
          FROM stream_ring.alerts

      - name: stream_ring_memory
        help: The server's shared-memory pool.
        values: [pool_bytes, reserved_bytes, used_bytes]
        query: SELECT pool_bytes, reserved_bytes, used_bytes FROM stream_ring.memory
