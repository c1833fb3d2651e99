# Prometheus alert rules over the metrics of sql_exporter.yml.  The label
# "responder" is the stream's COMMENT: route on it.
groups:
  - name: stream_ring
    rules:
      - alert: StreamBacklogNotRecovering
        expr: sql_stream_ring_alert{alert="backlog_not_recovering"}
        labels: {severity: warning}
        annotations:
          summary: The backlog of stream {{ $labels.stream }} is not returning to its baseline.
          action: Drain faster or publish less.  A larger stream only postpones the loss.

      - alert: StreamDeliveryAge
        expr: sql_stream_ring_alert{alert="delivery_age"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} is past max_delivery_seconds.
          action: Speed the consumer up, or cap the backlog as stream_ring.advise shows.

      - alert: StreamConsumerStalled
        expr: sql_stream_ring_alert{alert="stalled"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has stopped acknowledging.
          action: Restart the consumer, or drop it if it is no longer needed.

      # The view holds a gap that was skipped only briefly, so this also watches the counter.
      - alert: StreamGap
        expr: |
          max_over_time(sql_stream_ring_alert{alert="gap"}[10m])
          or ignoring (col, alert, responder) increase(sql_stream_ring_consumer{col="lost_events", consumer!=""}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A consumer of stream {{ $labels.stream }} has lost events.
          action: See stream_ring.eviction_gaps. For captured tables, skip the gap and call stream_ring.backfill.

      - alert: StreamCaptureStopped
        expr: sql_stream_ring_alert{alert=~"capture_disabled|capture_ended"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A table's changes no longer reach stream {{ $labels.stream }}.
          action: See stream_ring.captures, and run stream_ring.capture_table.

      - alert: StreamBackfillNeeded
        expr: sql_stream_ring_alert{alert="backfill_needed"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Mirrors that follow stream {{ $labels.stream }} lack changes to a table's rows.
          action: See stream_ring.captures, and call stream_ring.backfill.

      - alert: StreamNotReplicated
        expr: sql_stream_ring_alert{alert="not_replicated"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Logical replication leaves stream {{ $labels.stream }} behind.
          action: Move it with stream_ring.start_following and take_over, or list the publication's tables by name.

      - alert: StreamEventParked
        expr: sql_stream_ring_alert{alert="parked"}
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has an event that is out of attempts.
          action: Mend the error in stream_ring.held_keys, then run stream_ring.retry_now.

      - alert: StreamWorkerHung
        expr: sql_stream_ring_alert{alert="hung"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has a worker that does not finish.
          action: Run the command in the hint of stream_ring.alerts.

      - alert: StreamJobSlow
        expr: sql_stream_ring_alert{alert="slow"}
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has a worker that is alive, but has had one event for long.
          action: Find the job in stream_ring.leases.

      - alert: StreamKeysFailing
        expr: sql_stream_ring_alert{alert="failing"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has keys that keep failing.
          action: Mend the error in stream_ring.held_keys, then run stream_ring.retry_now.

      - alert: StreamTableBlocked
        expr: sql_stream_ring_alert{alert="blocked"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has a table whose events all wait for one held key.
          action: Find the key in stream_ring.alerts, and get it going with stream_ring.retry_now.

      - alert: StreamConsumerPaused
        expr: sql_stream_ring_alert{alert="paused"}
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} is paused while events wait.
          action: Resume it with stream_ring.alter_consumer.

      - alert: StreamHandlerCrashed
        expr: sql_stream_ring_alert{alert="crashed"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} is stopped, as its handler was running in two crashes.
          action: Mend the handler, then resume it with stream_ring.alter_consumer.

      - alert: StreamHoldFull
        expr: sql_stream_ring_alert{alert="hold_full"}
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has a failing key whose events do not fit its hold.
          action: Mend the failure, or raise hold_bytes.

      - alert: StreamDeadLettersUnread
        expr: sql_stream_ring_alert{alert="dead_letters"}
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} has dead letters that nobody reads.
          action: Mend their error and run stream_ring.redrive (for a mirror, stream_ring.backfill), or give their stream a consumer.

      - alert: StreamNearlyFull
        expr: sql_stream_ring_alert{alert="nearly_full"}
        labels: {severity: critical}
        annotations:
          summary: Stream {{ $labels.stream }} will soon reject its publishers.
          action: Get its consumers going, or enlarge it.

      - alert: StreamUnobserved
        expr: sql_stream_ring_alert{alert="unobserved"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Stream {{ $labels.stream }} is locked or damaged, and its metrics are missing.
          action: Follow the hint in stream_ring.alerts.

      - alert: StreamTransactionPrepared
        expr: sql_stream_ring_alert{alert="prepared"}
        labels: {severity: critical}
        annotations:
          summary: A prepared transaction is holding back the readers of stream {{ $labels.stream }}.
          action: Learn its outcome, and end it with a command from the hint in stream_ring.alerts.

      - alert: StreamTimerOverdue
        expr: sql_stream_ring_alert{alert="overdue"}
        labels: {severity: warning}
        annotations:
          summary: Scheduled events of stream {{ $labels.stream }} are due, and have not been published.
          action: Follow the hint in stream_ring.alerts.

      - alert: StreamScrubFailing
        expr: sql_stream_ring_alert{alert="scrub_failing"}
        labels: {severity: warning}
        annotations:
          summary: Expired events of stream {{ $labels.stream }} cannot be wiped from its file.
          action: Follow the hint in stream_ring.alerts.

      - alert: StreamBoundsDisagree
        expr: sql_stream_ring_alert{alert="bounds_disagree"}
        labels: {severity: info}
        annotations:
          summary: At its peak rate, stream {{ $labels.stream }} keeps less than retention_seconds.
          action: Enlarge the stream or shorten its retention.  stream_ring.advise gives both commands.

      - alert: StreamLossImminent
        expr: |
          sql_stream_ring_consumer{col="time_to_loss_seconds"} < 300
          and ignoring (col) sql_stream_ring_consumer{col="delivery_age_seconds"} > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} of stream {{ $labels.stream }} is behind, and within 5 minutes of losing events.
          action: Restore the consumer, or buy time with stream_ring.alter_stream.

      - alert: StreamRefusingEvents
        expr: increase(sql_stream_ring_stream{col=~"dropped_events|rejected_events"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Stream {{ $labels.stream }} is full, and {{ $labels.col }} is rising.
          action: Find the slowest consumer in stream_ring.delivery_age, and restore or drop it.

      # Any busy stream has a commit in flight at times, but its depth moves.
      - alert: StreamCommitStuck
        expr: |
          sql_stream_ring_depth{col="blocked"} == 1
          and ignoring (col) changes(sql_stream_ring_stream{col="published_events"}[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An unfinished commit is holding back the readers of stream {{ $labels.stream }}.
          action: Look up stream_ring.depth.blocking_pid in pg_stat_activity.  It may be waiting for a synchronous standby.

      - alert: StreamPoolNearlyReserved
        expr: |
          sql_stream_ring_memory{col="reserved_bytes"}
          > ignoring (col) 0.9 * sql_stream_ring_memory{col="pool_bytes"}
        labels: {severity: info}
        annotations:
          summary: Over 90% of the stream_ring memory pool is reserved.
          action: Raise stream_ring.max_memory before adding or enlarging memory-only streams.

      - alert: StreamMetricsMissing
        expr: absent(sql_stream_ring_memory) or sql_exporter_last_scrape_failed{sql_job="stream_ring"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The stream_ring metrics are missing or stale, so no other rule here can be trusted.
          action: Check prometheus-sql-exporter and its connection.
