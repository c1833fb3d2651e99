// The SQL interface through JDBC.  Prints a line per check: name, got, expected.

import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import org.postgresql.util.PGInterval;
import org.postgresql.util.PGobject;

public class Calls {
    static final UUID ID = UUID.fromString("0b7e1c5e-3f43-4a55-9a0f-6d1f0e7c2a11");
    static final String EVENT = "{\"name\": \"\u00e9 \\\"quoted\\\" \\\\ {a,b}\"}";
    static final byte[] BYTES = {0, '\\', 'x', -1};
    static final String SHOWN_BYTES = Arrays.toString(BYTES);

    static Connection conn;

    // The rows as "a|b;c|d", or the error's SQLSTATE.
    static String rows(String sql, Object... params) {
        try (PreparedStatement statement = conn.prepareStatement(sql)) {
            for (int i = 0; i < params.length; i++) statement.setObject(i + 1, params[i]);
            ResultSet result = statement.executeQuery();
            List<String> rows = new ArrayList<>();
            while (result.next()) {
                List<String> row = new ArrayList<>();
                for (int i = 1; i <= result.getMetaData().getColumnCount(); i++) {
                    Object value = result.getObject(i);
                    row.add(value instanceof byte[] ? Arrays.toString((byte[]) value) : result.getString(i));
                }
                rows.add(String.join("|", row));
            }
            return String.join(";", rows);
        } catch (SQLException error) {
            return error.getSQLState();
        }
    }

    static void check(String name, String got, String expected) {
        System.out.println(name + "\t" + got + "\t" + expected);
    }

    // The function is given the stream, a payload, a key and a dedupe id.
    static void publishes(String name, String function, String stream, Object payload, Object key, Object id,
                          String expected) {
        long position = Long.parseLong(rows("SELECT stream_ring.last_seq(?)", stream));
        String read = stream.equals("json") ? "read" : "read_" + stream;
        String result = rows("SELECT 'done' FROM stream_ring." + function + "(?, ?, ?, ?)", stream, payload, key, id);
        if (result.equals("done")) {
            result = rows("SELECT key, payload FROM stream_ring." + read + "(?, ?)", stream, position);
        }
        check(name, result, expected);
    }

    static void publishing() throws SQLException {
        for (String kind : List.of("json", "text", "bytea")) {
            rows("SELECT stream_ring.create_stream(?, retention_seconds => ?, max_bytes => ?, payload_type => ?,"
                 + " durable => ?, dedupe_ids => ?)", kind, 3600L, 1L << 32, kind, true, 100);
        }
        check("create_stream", rows("SELECT count(*) FROM stream_ring.streams WHERE max_bytes = ?", 1L << 32), "3");

        PGobject jsonb = new PGobject();
        jsonb.setType("jsonb");
        jsonb.setValue("[1]");
        publishes("a String", "publish", "json", EVENT, null, null, "null|" + EVENT);
        publishes("a PGobject", "publish", "json", jsonb, null, null, "null|[1]");
        for (Object label : List.of("k", (short) 7, 70000, Long.MAX_VALUE, 1.5, new BigDecimal("2.50"), ID)) {
            publishes("key and id " + label, "publish", "json", "1", label, label, label + "|1");
            publishes("id " + label + " again, as a String", "publish", "json", "2", null, label.toString(), "");
        }
        publishes("text", "publish", "text", "a\\", "k", null, "k|a\\");
        publishes("byte[]", "publish", "bytea", BYTES, 1, null, "1|" + SHOWN_BYTES);
        publishes("publish_bytea", "publish_bytea", "bytea", BYTES, ID, 1, ID + "|" + SHOWN_BYTES);

        publishes("String[]", "publish_batch", "json", new String[] {EVENT, "2"}, new String[] {"a", null},
                  new int[] {101, 102}, "a|" + EVENT + ";null|2");
        publishes("a JSON array", "publish_batch", "json", "[1, [2]]", new long[] {1, Long.MAX_VALUE},
                  new Long[] {102L, 103L}, Long.MAX_VALUE + "|[2]");
        publishes("createArrayOf", "publish_batch", "json", conn.createArrayOf("json", new String[] {"1"}),
                  conn.createArrayOf("uuid", new UUID[] {ID}), null, ID + "|1");
        publishes("texts", "publish_batch", "text", new String[] {"", "NULL", "a,b"}, null, null,
                  "null|;null|NULL;null|a,b");
        publishes("byte[][]", "publish_batch", "bytea", new byte[][] {BYTES, {}}, null, null,
                  "null|" + SHOWN_BYTES + ";null|[]");
        publishes("an empty batch", "publish_batch", "json", new String[0], new long[0], new String[0], "");
        publishes("a null payload", "publish", "json", null, null, null, "22004");
        publishes("invalid JSON", "publish", "json", "{", null, null, "22P02");

        // Enough rounds for the driver to prepare the statement on the server.
        String position = rows("SELECT stream_ring.last_seq('json')");
        try (PreparedStatement insert = conn.prepareStatement("INSERT INTO streams.json (key, payload) VALUES (?, ?::json)")) {
            for (int n = 1; n <= 20; n++) {
                insert.setInt(1, n);
                insert.setString(2, "{}");
                insert.addBatch();
                rows("SELECT stream_ring.publish('json', ?, ?)", "{}", n);
            }
            insert.executeBatch();
        }
        check("prepared calls and executeBatch",
              rows("SELECT count(*), sum(key::int) FROM stream_ring.read('json', ?)", Long.valueOf(position)), "40|420");
    }

    static void reading() {
        rows("SELECT stream_ring.create_stream('jobs', max_events => ?, on_full => ?)", 3, "reject");
        rows("SELECT stream_ring.create_consumer('jobs', ?)", "solo");
        rows("SELECT stream_ring.create_consumer('jobs', ?, partitions => ?, max_attempts => ?)", "team", 4L, 5L);
        check("wait times out", rows("SELECT stream_ring.wait(?, ?, ?)", "jobs", null, 0.01), "f");
        check("publish_batch counts", rows("SELECT stream_ring.publish_batch('jobs', ?, ?)", "[1, 2, 3]", new int[] {9, 9, 9}), "3");
        check("SR003", rows("SELECT stream_ring.publish('jobs', ?)", "4"), "SR003");
        check("wait", rows("SELECT stream_ring.wait(?, ?, ?)", "jobs", 2L, 5), "t");
        check("wait_ready", rows("SELECT stream_ring.wait_ready(?, ?)", new String[] {"jobs", "text"}, new Long[] {3L, null}),
              "{text}");
        check("read since", rows("SELECT seq, missed FROM stream_ring.read(?, max_events => ?, since => ?)",
                                 "jobs", 1, OffsetDateTime.parse("2020-01-01T00:00Z")), "1|0");
        check("read_batch", rows("SELECT * FROM stream_ring.read_batch(?, ?)", "jobs", 1L), "3|2|0|[2,3]");
        check("SR002", rows("SELECT * FROM stream_ring.read(?, ?)", "jobs", Long.MAX_VALUE), "SR002");

        String consume = "SELECT seq FROM stream_ring.consume(?, ?, ?)";
        check("consume", rows(consume, "jobs", "solo", 2), "1;2");
        check("ack of null", rows("SELECT stream_ring.ack(?, ?, ?)", "jobs", "solo", null), "");
        rows("SELECT stream_ring.ack(?, ?, ?)", "jobs", "solo", 2L);
        check("ack", rows(consume, "jobs", "solo", 2), "3");

        String claim = " FROM stream_ring.claim('jobs', 'team', ?, ?)";
        long lease = Long.parseLong(rows("SELECT lease" + claim, 1, 600));
        rows("SELECT stream_ring.nack('jobs', 'team', ?, ?, ?)", lease, 0, "failed");
        check("SR005", rows("SELECT stream_ring.ack_lease('jobs', 'team', ?)", lease), "SR005");
        String[] retry = rows("SELECT lease, attempt, seq" + claim, 1, 600.5).split("\\|", 2);
        check("claim after nack", retry[1], "2|1");
        rows("SELECT stream_ring.ack_lease('jobs', 'team', ?, ?)", Long.valueOf(retry[0]), 1L);
        check("ack_lease", rows("SELECT seq" + claim, 10, 600), "2;3");

        rows("SELECT stream_ring.trim_stream(?, ?)", "text", 1L);
        check("SR001", rows("SELECT * FROM stream_ring.read_text(?, ?)", "text", 0L), "SR001");
    }

    static void leasing() {
        rows("SELECT stream_ring.create_stream('hooks'), stream_ring.create_stream('dead')");
        rows("SELECT stream_ring.create_consumer('hooks', 'w', partitions => 1, dead_letter => 'dead')");
        rows("SELECT stream_ring.publish_batch('hooks', ?, ?)", "[1, 2, 3, 4, 5, 6]", new int[] {1, 2, 3, 4, 5, 5});
        long lease = Long.parseLong(rows("SELECT lease FROM stream_ring.claim('hooks', 'w', 1, worker => ?)", "me"));
        check("claim with a lease",
              rows("SELECT seq FROM stream_ring.claim('hooks', 'w', lease => ?, max_per_key => ?)", lease, 1), "2;3;4;5");

        String ack = "SELECT stream_ring.ack_events('hooks', 'w', ?, ?)";
        check("ack_events with a long[]", rows(ack, lease, new long[] {1}), "1");
        check("ack_events with an Integer[]", rows(ack, lease, new Integer[] {1, 2}), "1");
        check("nack_event", rows("SELECT stream_ring.nack_event('hooks', 'w', ?, ?, ?, ?, ?)", lease, 3L, "failed", 0.5, true), "");
        check("snooze_event", rows("SELECT stream_ring.snooze_event('hooks', 'w', ?, ?, ?)", lease, 4L, 3600), "");
        check("leased", rows("SELECT seq, key, payload FROM stream_ring.leased('hooks', 'w', ?)", lease), "5|5|5");
        check("snooze_key", rows("SELECT stream_ring.snooze_key('hooks', 'w', ?, ?)", "6", "1 hour"), "");
        check("held by a String", rows("SELECT seq, payload FROM stream_ring.held('hooks', 'w', ?)", "4"), "4|4");
        check("held by a long", rows("SELECT seq, payload FROM stream_ring.held('hooks', 'w', ?)", 4L), "4|4");
        check("skip_key", rows("SELECT stream_ring.skip_key('hooks', 'w', ?)", 4L), "1");
        check("redrive by a String", rows("SELECT stream_ring.redrive('hooks', 'w', key => ?)", "3"), "1");
        check("redrive by a long", rows("SELECT stream_ring.redrive('hooks', 'w', key => ?)", 4L), "1");
    }

    static void tags(String name, String function, Object payload, Object key, Object headers, String expected) {
        long position = Long.parseLong(rows("SELECT stream_ring.last_seq('tagged')"));
        rows("SELECT stream_ring." + function + "('tagged', ?, ?, headers => ?)", payload, key, headers);
        check("headers as " + name, rows("SELECT headers FROM stream_ring.read('tagged', ?)", position), expected);
    }

    static void tagging() throws SQLException {
        String a = "{\"tenant\": \"7\"}";
        PGobject jsonb = new PGobject();
        jsonb.setType("jsonb");
        jsonb.setValue(EVENT);
        rows("SELECT stream_ring.create_stream('tagged', compression => ?)", "none");
        tags("a String", "publish", "1", "a", a, a);
        tags("a PGobject", "publish", "1", 7, jsonb, EVENT);
        tags("null", "publish", "1", null, null, "null");
        tags("one for a batch", "publish_batch", "[1, 2]", null, a, a + ";" + a);
        tags("a JSON array", "publish_batch", "[1, 2]", new int[] {7, 8}, "[null, " + EVENT + "]", "null;" + EVENT);
        tags("String[]", "publish_batch", "[1, 2]", new String[] {"a", "b"}, new String[] {EVENT, null}, EVENT + ";null");

        String filtered = "SELECT seq FROM stream_ring.read('tagged', keys => ?, headers => ?)";
        check("a filter of keys", rows(filtered, new String[] {"a", "7"}, null), "1;2;6;8");
        check("a filter in a String", rows(filtered, null, a), "1;4;5");
        check("a filter in a PGobject", rows(filtered, null, jsonb), "2;7;8");
        check("a filtered wait",
              rows("SELECT stream_ring.wait('tagged', ?, 0, keys => ?, headers => ?)", 1L, new String[] {"a"}, a), "f");
        check("read_position", rows("SELECT stream_ring.read_position(?)", "tagged"), "9");
        check("whole_transactions",
              rows("SELECT seq, txn, last_in_txn FROM stream_ring.read('tagged', 3, 1, whole_transactions => ?)", true),
              "4|4|f;5|4|t");
    }

    static void quantities(String name, Object duration, Object size, Object count) {
        rows("SELECT stream_ring.create_stream(?, ?, ?, ?)", name, duration, size, count);
        rows("SELECT stream_ring.create_consumer(?, 'c', partitions => 1, max_backoff_seconds => ?, hold_bytes => ?)",
             name, duration, size);
        rows("SELECT stream_ring.publish(?, '1')", name);
        check("settings as " + name,
              rows("SELECT retention_seconds::int, max_bytes, max_events, max_backoff_seconds::int, hold_bytes"
                   + " FROM stream_ring.streams JOIN stream_ring.consumers USING (stream) WHERE stream = ?", name),
              "5400|67108864|1000000|5400|67108864");
        check("and as the limits of calls",
              rows("SELECT r.seq, c.seq FROM stream_ring.read(?, 0, ?, ?) r, stream_ring.claim(?, 'c', ?, ?) c",
                   name, count, size, name, count, duration), "1|1");
    }

    public static void main(String[] args) throws SQLException {
        conn = DriverManager.getConnection(args[0]);
        publishing();
        reading();
        leasing();
        tagging();
        quantities("Strings", "90 minutes", "64MB", "1e6");
        quantities("a PGInterval and doubles", new PGInterval("90 minutes"), 67108864.0, 1e6);
        quantities("a Duration's text and BigDecimals", Duration.ofMinutes(90).toString(), new BigDecimal(1 << 26),
                   new BigDecimal("1E+6"));
        quantities("integers", 5400, 1L << 26, 1000000);
    }
}
