import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;

/** RocketMQ's own client at its defaults: 64 threads send with a selector, while an orderly listener consumes. */
final class StockLoad extends Load {
    private static final int THREADS = 64;

    private final DefaultMQProducer producer = new DefaultMQProducer("java");
    private final Semaphore handled = new Semaphore(0);

    private StockLoad(String address, String topic) throws Exception {
        producer.setNamesrvAddr(address);
        producer.setSendMsgTimeout(30_000);
        producer.start();
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer("java");
        consumer.setNamesrvAddr(address);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(topic, "*");
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            messages.forEach(message -> check(topic, message.getBody()));
            handled.release(messages.size());
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
    }

    @Override
    void send(String topic, int count) throws Exception {
        var lanes = IntStream.range(0, THREADS).mapToObj(n -> new Thread(() -> sendLane(topic, n, count))).toList();
        lanes.forEach(Thread::start);
        for (Thread lane : lanes) {
            lane.join();
        }
    }

    private void sendLane(String topic, int first, int count) {
        try {
            for (int n = first; n < count; n += THREADS) {
                int key = n % (KEYS - KEYS % THREADS);
                Message message = new Message(topic, body(topic, key));
                SendStatus status = producer.send(message, new SelectMessageQueueByHash(), key).getSendStatus();
                if (status != SendStatus.SEND_OK) {
                    throw new IllegalStateException(status.toString());
                }
            }
        } catch (Exception error) {
            fail(error);
        }
    }

    @Override
    void consume(String topic, int count) throws InterruptedException {
        if (!handled.tryAcquire(count, 120, TimeUnit.SECONDS)) {
            throw new IllegalStateException("messages are missing");
        }
    }

    public static void main(String[] arguments) throws Exception {
        new StockLoad(arguments[0], arguments[1]).serve();
    }
}
