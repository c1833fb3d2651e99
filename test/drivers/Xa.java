// Publishing and consuming in XA transactions.  Prints a line per check: name, got, expected.

import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import javax.sql.XAConnection;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import javax.transaction.xa.Xid;
import org.postgresql.xa.PGXADataSource;

public class Xa {
    record Id(byte number) implements Xid {
        public int getFormatId() {
            return 1;
        }

        public byte[] getGlobalTransactionId() {
            return new byte[] {number};
        }

        public byte[] getBranchQualifier() {
            return new byte[] {1};
        }
    }

    static PGXADataSource source = new PGXADataSource();
    static Connection plain;

    static String ask(Connection conn, String sql) throws SQLException {
        try (Statement statement = conn.createStatement()) {
            if (!statement.execute(sql)) {
                return null;
            }
            ResultSet rows = statement.getResultSet();
            return rows.next() ? rows.getString(1) : null;
        }
    }

    static void check(String name, String sql, String expected) throws SQLException {
        System.out.println(name + "\t" + ask(plain, sql) + "\t" + expected);
    }

    // The application's connection is gone before the outcome is given.
    static void prepare(int number, String sql) throws SQLException, XAException {
        XAConnection branch = source.getXAConnection();
        Xid id = new Id((byte) number);
        Connection conn = branch.getConnection();

        branch.getXAResource().start(id, XAResource.TMNOFLAGS);
        ask(conn, sql);
        branch.getXAResource().end(id, XAResource.TMSUCCESS);
        branch.getXAResource().prepare(id);
        branch.close();
    }

    public static void main(String[] args) throws SQLException, XAException {
        String keys = "SELECT string_agg(key, ' ') FROM stream_ring.read('xa', 0)";
        String lag = "SELECT lag_events FROM stream_ring.delivery_age WHERE (stream, consumer) = ('xa', 'c')";

        source.setUrl(args[0]);
        plain = source.getConnection();
        XAResource manager = source.getXAConnection().getXAResource();
        ask(plain, "CREATE TABLE xa (id int PRIMARY KEY)");
        ask(plain, "SELECT stream_ring.create_stream('xa', two_phase => true)");
        ask(plain, "SELECT stream_ring.create_consumer('xa', 'c'), stream_ring.capture_table('xa', 'xa')");

        prepare(1, "INSERT INTO xa VALUES (1)");
        prepare(2, "INSERT INTO xa VALUES (2); SELECT stream_ring.publish('xa', '{}', 'own')");
        check("prepared events are not read", keys, "null");
        manager.rollback(new Id((byte) 1));
        manager.commit(manager.recover(XAResource.TMSTARTRSCAN)[0], false);
        check("those of a recovered commit are", keys, "2 own");

        prepare(3, "SELECT seq FROM stream_ring.consume('xa', 'c', auto_ack => true)");
        check("a prepared acknowledgement does not count", lag, "2");
        manager.commit(new Id((byte) 3), false);
        check("a committed one does", lag, "0");
    }
}
