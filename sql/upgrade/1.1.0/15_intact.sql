
-- It starts empty, since an earlier crash may have emptied any unlogged table.
CREATE UNLOGGED TABLE _intact (stream oid, relid oid, PRIMARY KEY (stream, relid)) USING heap;
