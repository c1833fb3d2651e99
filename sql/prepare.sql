-- Every documented call resolves with untyped parameters, as drivers send them, and with untyped literals.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

CREATE FUNCTION pg_temp.run(call text, arguments text[]) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  literal text = call;
  types regtype[];
BEGIN
  FOR i IN REVERSE cardinality(arguments) .. 1 LOOP
    literal = replace(literal, '$' || i, quote_nullable(arguments[i]));
  END LOOP;
  literal = pg_temp.try('SELECT ' || literal);
  EXECUTE 'PREPARE call AS SELECT ' || call;
  SELECT parameter_types INTO types FROM pg_prepared_statements WHERE name = 'call';
  EXECUTE format('EXECUTE call(%s)', (SELECT string_agg(quote_nullable(a), ', ') FROM unnest(arguments) a));
  DEALLOCATE call;
  RETURN format('%s; %s', literal, array_to_string(types, ', '));
END $$;

SELECT call, pg_temp.run(call, arguments::text[]) FROM (VALUES
  ('create_stream($1)', '{prep}'),
  ('create_stream($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)', '{prep_bytea,60,65536,99,reject,bytea,t,5,10,f}'),
  ('alter_stream($1, $2, $3, $4, $5, $6, $7)', '{prep,3600,65536,99,drop_oldest,5,10}'),
  ('publish($1, $2)', '{prep,1}'),
  ('publish($1, $2, $3)', '{prep,2,k}'),
  ('publish($1, $2, $3, $4)', '{prep,3,k,id3}'),
  ('publish($1, $2, dedupe_id => $3)', '{prep,4,id4}'),
  ('publish(stream => $1, key => $2, payload => $3)', '{prep,k,5}'),
  ('publish($1, $2::jsonb, $3)', '{prep,6,k}'),
  ('publish($1, $2, $3::int)', '{prep,7,7}'),
  ('publish($1, $2::json, $3::bigint, $4)', '{prep,8,8,id8}'),
  ('publish($1, $2, $3, $4::int)', '{prep,9,NULL,9}'),
  ('publish_batch($1, $2)', '{prep,"[10, 11]"}'),
  ('publish_batch($1, $2, $3, $4)', '{prep,"{12}","{k}","{id12}"}'),
  ('publish_batch($1, $2::jsonb[], $3)', '{prep,"{13}","{k}"}'),
  ('publish_batch($1, $2, $3::int[], $4::int[])', '{prep,[14],"{14}","{14}"}'),
  ('publish_bytea($1, $2)', '{prep_bytea,"\\x00"}'),
  ('publish_bytea($1, $2, $3, $4)', '{prep_bytea,"\\xff",k,id}'),
  ('publish_bytea($1, $2, $3::int)', '{prep_bytea,a,1}'),
  ('last_published_seq($1)', '{prep}'),
  ('last_seq($1)', '{prep}'),
  ('read($1, $2, $3, $4, $5, $6)', '{prep,0,10,1000,skip,NULL}'),
  ('read_text($1, since => $2)', '{prep,2000-01-01}'),
  ('read_bytea($1, $2)', '{prep_bytea,0}'),
  ('read_batch($1, $2, $3, $4, $5, $6)', '{prep,0,10,1000,skip,NULL}'),
  ('wait($1, $2, $3)', '{prep,0,0}'),
  ('wait_any($1, $2, $3)', '{"{prep}","{0}",0}'),
  ('create_consumer($1, $2, $3, $4, $5)', '{prep,c,earliest,skip,t}'),
  ('create_consumer($1, $2, partitions => $3, max_attempts => $4, dead_letter => $5)', '{prep_bytea,w,4,3,prep}'),
  ('alter_consumer($1, $2, on_gap => $3)', '{prep,c,error}'),
  ('seek($1, $2, $3)', '{prep,c,0}'),
  ('seek($1, $2, since => $3)', '{prep,c,2000-01-01}'),
  ('seek($1, $2, start_at => $3)', '{prep,c,latest}'),
  ('consume($1, $2, $3, $4, $5)', '{prep,c,10,1000,t}'),
  ('consume_text($1, $2)', '{prep,c}'),
  ('ack($1, $2, $3)', '{prep,c,0}'),
  ('wait_for($1, $2, $3)', '{prep,c,0}'),
  ('claim_bytea($1, $2, $3, $4)', '{prep_bytea,w,10,30}'),
  ('drop_consumer($1, $2, $3)', '{prep,c,t}'),
  ('trim_stream($1, $2)', '{prep,0}')) calls (call, arguments) \g (format=unaligned fieldsep=': ')
SELECT payloads FROM read_batch('prep') UNION ALL SELECT payloads FROM read_batch('prep_bytea');

-- These need a lease, or have much to say, so they are only resolved.
CREATE FUNCTION pg_temp.resolves(call text) RETURNS text LANGUAGE sql
RETURN pg_temp.try('PREPARE call AS SELECT ' || call || '; DEALLOCATE call');
SELECT call, pg_temp.resolves(call) FROM unnest(ARRAY['consume_bytea($1, $2)', 'claim($1, $2, $3, $4)', 'claim_text($1, $2)',
  'ack_lease($1, $2, $3, $4)', 'nack($1, $2, $3, $4, $5, $6)', 'release($1, $2, $3)',
  'retry_now($1, $2, $3)', 'skip_event($1, $2, $3)', 'redrive($1, $2, $3)', 'extend_lease($1, $2, $3, $4)',
  'redrive($1, $2, $3, $4)', 'claim($1, $2, $3, $4, $5, $6, $7)', 'leased($1, $2, $3)', 'ack_events($1, $2, $3, $4)', 'held($1, $2, $3)',
  'nack_event($1, $2, $3, $4, $5, $6, $7)', 'snooze_event($1, $2, $3, $4, $5)', 'snooze_key($1, $2, $3, $4)', 'skip_key($1, $2, $3)', 'verify_stream($1)',
  'size_retention($1, $2, $3, $4, $5, $6)', 'size_capacity($1, $2, $3, $4)', 'advise($1, $2)']) call;

SELECT pg_temp.run('drop_stream($1, $2)', ARRAY[stream, 't']) FROM unnest('{prep_bytea,prep}'::text[]) stream;
