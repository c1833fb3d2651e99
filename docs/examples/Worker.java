// Prints each event of the stream "emails", at least once.
//
// java -cp postgresql.jar Worker.java 'jdbc:postgresql://localhost/shop?user=mailer'

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;

public class Worker {
    static void send(long seq, String payload) {
        System.out.println(seq + " " + payload);
    }

    public static void main(String[] args) throws SQLException {
        try (Connection conn = DriverManager.getConnection(args[0])) {
            PreparedStatement wait = conn.prepareStatement("SELECT stream_ring.wait_for('emails', 'mailer')");
            PreparedStatement consume = conn.prepareStatement(
                "SELECT seq, payload FROM stream_ring.consume('emails', 'mailer', auto_ack => true)");
            while (true) {
                conn.setAutoCommit(true);
                wait.execute();
                conn.setAutoCommit(false);
                try (ResultSet rows = consume.executeQuery()) {
                    while (rows.next()) send(rows.getLong("seq"), rows.getString("payload"));
                }
                conn.commit();
            }
        }
    }
}
