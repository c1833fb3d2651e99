-- What the statements of the DDL model use.

CREATE TABLE committed (transaction integer PRIMARY KEY);
CREATE TABLE noise (letters bytea);
ALTER TABLE noise ALTER letters SET STORAGE EXTERNAL;
INSERT INTO noise SELECT string_agg(encode(sha256(int4send(n)), 'base64'), '')::bytea FROM generate_series(1, 30000) n;

-- An event's payload follows from its id and size.  One in four compresses well.
CREATE FUNCTION body(id integer, bytes integer) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF id / 16 % 4 = 0 THEN
    RETURN rpad(id || ':', bytes, md5(id::text));
  END IF;
  RETURN id || ':' || (SELECT convert_from(substr(letters, 1 + (id * 30011::bigint % 1000000)::integer, bytes - length(id || ':')), 'UTF8')
                       FROM noise);
END $$;
