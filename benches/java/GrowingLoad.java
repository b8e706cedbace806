import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.util.BitSet;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;

/**
 * An application with a 5 ms handler on 64 threads. Each key has a few messages under way, and handling one sends the
 * next, so the load is what the consumer can take. Each line of input is answered with the figures since the last one.
 */
final class GrowingLoad {
    private static final int THREADS = 64;
    private static final int KEYS = 256;
    private static final int UNDER_WAY = 3;

    private final DefaultMQProducer producer = new DefaultMQProducer("java");
    private final List<ExecutorService> lanes = Stream.generate(Executors::newSingleThreadExecutor).limit(THREADS).toList();
    private final List<Key> keys = IntStream.range(0, KEYS).mapToObj(Key::new).toList();
    private final AtomicLong handled = new AtomicLong();
    private final AtomicLong overtaken = new AtomicLong();
    private final AtomicLong longestPause = new AtomicLong();
    private final String topic;

    private final class Key {
        private final int number;
        private final BitSet seen = new BitSet();
        private int sent;
        private long handledAt = System.nanoTime();

        Key(int number) {
            this.number = number;
        }

        void sendNext() {
            lanes.get(number % THREADS).execute(() -> {
                try {
                    byte[] body = ByteBuffer.allocate(100).putInt(number).putInt(sent++).array();
                    producer.send(new Message(topic, body), new SelectMessageQueueByHash(), number);
                } catch (Exception error) {
                    Load.fail(error);
                }
            });
        }

        synchronized void note(int step) {
            if (!seen.get(step)) {
                overtaken.addAndGet(step < seen.length() ? 1 : 0);
                seen.set(step);
                handled.incrementAndGet();
                notePause();
                handledAt = System.nanoTime();
                sendNext();
            }
        }

        synchronized void notePause() {
            longestPause.accumulateAndGet(System.nanoTime() - handledAt, Math::max);
        }
    }

    private GrowingLoad(String address, String topic) throws Exception {
        this.topic = topic;
        producer.setNamesrvAddr(address);
        producer.setSendMsgTimeout(30_000);
        producer.start();
        IntStream.range(0, UNDER_WAY).forEach(_ -> keys.forEach(Key::sendNext));
        // Producers and consumers ask for routes every 30 s, and in separate services they do so at different moments.
        Thread.sleep(ThreadLocalRandom.current().nextInt(30_000));
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer("java");
        consumer.setNamesrvAddr(address);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setConsumeThreadMin(THREADS);
        consumer.setConsumeThreadMax(THREADS);
        consumer.subscribe(topic, "*");
        consumer.registerMessageListener((MessageListenerOrderly) (messages, _) -> {
            ByteBuffer stamp = ByteBuffer.wrap(messages.getFirst().getBody());
            work();
            keys.get(stamp.getInt()).note(stamp.getInt());
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
    }

    private static void work() {
        try {
            Thread.sleep(5);
        } catch (InterruptedException error) {
            Load.fail(error);
        }
    }

    public static void main(String[] arguments) throws Exception {
        GrowingLoad load = new GrowingLoad(arguments[0], arguments[1]);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (long since = System.nanoTime(); input.readLine() != null; since = System.nanoTime()) {
            load.keys.forEach(Key::notePause);
            double rate = load.handled.getAndSet(0) * 1e9 / (System.nanoTime() - since);
            System.out.println("result " + rate + " " + load.longestPause.getAndSet(0) / 1e9 + " " + load.overtaken.get());
        }
        Runtime.getRuntime().halt(0);
    }
}
