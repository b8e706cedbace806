import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;

/**
 * A load generator that stays alive, and so stays warm, between rounds. It reads lines of "send|consume TOPIC COUNT",
 * and answers each with "result" and the messages a second. A wrong count or order ends the process.
 */
abstract class Load {
    static final int KEYS = 10_000;
    private static final int SIZE = 1024;
    private static final byte[] NOISE = new byte[64 << 20];

    private final Map<String, int[]> sent = new HashMap<>();
    private final Map<String, int[]> seen = new HashMap<>();

    abstract void send(String topic, int count) throws Exception;

    /** Returns once the next messages of the topic have passed {@link #check}. */
    abstract void consume(String topic, int count) throws Exception;

    /** The next body of a key, which no two threads may share. */
    byte[] body(String topic, int key) {
        int start = ThreadLocalRandom.current().nextInt(NOISE.length - SIZE);
        return ByteBuffer.wrap(Arrays.copyOfRange(NOISE, start, start + SIZE))
                .putInt(key).putInt(sent.get(topic)[key]++).array();
    }

    void check(String topic, byte[] body) {
        ByteBuffer stamp = ByteBuffer.wrap(body);
        int key = stamp.getInt();
        if (stamp.getInt() != seen.get(topic)[key]++) {
            fail(new IllegalStateException("key " + key + " is out of order"));
        }
    }

    static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }

    void serve() {
        ThreadLocalRandom.current().nextBytes(NOISE);
        try (BufferedReader input = new BufferedReader(new InputStreamReader(System.in))) {
            for (String line; (line = input.readLine()) != null; ) {
                String[] words = line.split(" ");
                int count = Integer.parseInt(words[2]);
                sent.putIfAbsent(words[1], new int[KEYS]);
                seen.putIfAbsent(words[1], new int[KEYS]);
                long began = System.nanoTime();
                if (words[0].equals("send")) {
                    send(words[1], count);
                } else {
                    consume(words[1], count);
                }
                System.out.println("result " + count * 1e9 / (System.nanoTime() - began));
            }
        } catch (Exception error) {
            fail(error);
        }
        Runtime.getRuntime().halt(0);
    }
}
