import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Kafka's own client, batching as hard as it can. The topic "synced" is flushed at each write, and "unsynced" is not. */
final class KafkaLoad extends Load {
    private static final int PARTITIONS = 64;

    private final String address;
    private final KafkaProducer<byte[], byte[]> producer;
    private final Map<String, KafkaConsumer<byte[], byte[]>> consumers = new HashMap<>();

    private KafkaLoad(String address) throws Exception {
        this.address = address;
        try (Admin admin = Admin.create(Map.of("bootstrap.servers", address))) {
            admin.createTopics(List.of(
                    new NewTopic("synced", PARTITIONS, (short) 1).configs(Map.of("flush.messages", "1")),
                    new NewTopic("unsynced", PARTITIONS, (short) 1))).all().get();
        }
        // A producer that meets a partition before it has a leader can get stuck, so wait until each answers.
        for (String topic : List.of("synced", "unsynced")) {
            consumers.put(topic, open(topic));
            consumers.get(topic).endOffsets(consumers.get(topic).assignment());
        }
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", address, "acks", "all", "batch.size", 256 << 10, "linger.ms", 20,
                "max.request.size", 16 << 20, "buffer.memory", 128L << 20, "send.buffer.bytes", -1);
        producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    @Override
    void send(String topic, int count) {
        for (int n = 0; n < count; n++) {
            int key = n % KEYS;
            producer.send(new ProducerRecord<>(topic, Integer.toString(key).getBytes(), body(topic, key)), (done, error) -> {
                if (error != null) {
                    fail(error);
                }
            });
        }
        producer.flush();
    }

    @Override
    void consume(String topic, int count) {
        KafkaConsumer<byte[], byte[]> consumer = consumers.get(topic);
        for (int left = count; left > 0; ) {
            var records = consumer.poll(Duration.ofSeconds(30));
            if (records.isEmpty()) {
                throw new IllegalStateException(left + " messages are missing");
            }
            records.forEach(record -> check(topic, record.value()));
            left -= records.count();
        }
    }

    private KafkaConsumer<byte[], byte[]> open(String topic) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", address, "auto.offset.reset", "earliest", "receive.buffer.bytes", -1);
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.assign(IntStream.range(0, PARTITIONS).mapToObj(n -> new TopicPartition(topic, n)).toList());
        return consumer;
    }

    public static void main(String[] arguments) throws Exception {
        new KafkaLoad(arguments[0]).serve();
    }
}
