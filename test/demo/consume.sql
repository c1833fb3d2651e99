SELECT * FROM stream_ring.consume('accounts', 'slow', max_events => :batch_events, auto_ack => true);
