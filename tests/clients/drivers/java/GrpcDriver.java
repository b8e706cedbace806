import java.io.IOException;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Base64;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientConfigurationBuilder;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.Message;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.SendReceipt;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;

/** Drives the Java gRPC client, with its default of TLS. */
final class GrpcDriver {
    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();

    private GrpcDriver() {}

    public static void main(String[] arguments) throws IOException {
        Pipe.serve(arguments, options -> switch (options.role()) {
            case "producer", "transactional" -> producer(options);
            case "orderly" -> push(options);
            default -> simple(options);
        });
    }

    private static ClientConfiguration configuration(Pipe.Options options) {
        // Loading the client's classes can take longer than its default of 3 s.
        ClientConfigurationBuilder builder =
                ClientConfiguration.newBuilder().setEndpoints(options.address()).setRequestTimeout(Duration.ofSeconds(30));
        if (options.accessKey() != null) {
            builder.setCredentialProvider(new StaticSessionCredentialsProvider(options.accessKey(), options.secretKey()));
        }
        if (options.namespace() != null) {
            builder.setNamespace(options.namespace());
        }
        return builder.build();
    }

    private static Map<String, FilterExpression> subscription(Pipe.Options options) {
        FilterExpressionType type = options.role().equals("sql") ? FilterExpressionType.SQL92 : FilterExpressionType.TAG;
        return Map.of(options.topic(), new FilterExpression(options.filter(), type));
    }

    private static Pipe.Client producer(Pipe.Options options) throws ClientException {
        Producer producer = PROVIDER.newProducerBuilder().setClientConfiguration(configuration(options))
                .setTransactionChecker(message -> TransactionResolution.COMMIT).setTopics(options.topic()).build();
        return new Pipe.Client(outgoing -> Pipe.inThread(() -> {
            SendReceipt receipt = options.role().equals("transactional")
                    ? producer.send(message(outgoing), producer.beginTransaction()) : producer.send(message(outgoing));
            return new Pipe.Sent(receipt.getMessageId().toString(), null, null);
        }), producer);
    }

    private static Message message(Pipe.Outgoing outgoing) {
        MessageBuilder message = PROVIDER.newMessageBuilder().setTopic(outgoing.topic())
                .setBody(Base64.getDecoder().decode(outgoing.body())).setKeys(outgoing.searchKeys().toArray(String[]::new));
        if (outgoing.key() != null) {
            message.setMessageGroup(outgoing.key());
        }
        if (outgoing.tag() != null) {
            message.setTag(outgoing.tag());
        }
        if (outgoing.deliverAt() > 0) {
            message.setDeliveryTimestamp(outgoing.deliverAt());
        }
        outgoing.properties().forEach(message::addProperty);
        return message.build();
    }

    private static Pipe.Client push(Pipe.Options options) throws ClientException {
        return new Pipe.Client(null, PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration(options))
                .setConsumerGroup(options.group()).setSubscriptionExpressions(subscription(options))
                .setMessageListener(message -> handle(message) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE).build());
    }

    private static Pipe.Client simple(Pipe.Options options) throws ClientException {
        SimpleConsumer consumer = PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(configuration(options))
                .setConsumerGroup(options.group()).setSubscriptionExpressions(subscription(options))
                .setAwaitDuration(Duration.ofSeconds(5)).build();
        AtomicBoolean running = new AtomicBoolean(true);
        CompletableFuture<Void> loop = Pipe.inThread(() -> {
            while (running.get()) {
                try {
                    for (MessageView message : consumer.receive(16, Duration.ofSeconds(15))) {
                        if (handle(message)) {
                            consumer.ack(message);
                        } else {
                            consumer.changeInvisibleDuration(message, Duration.ofSeconds(1));
                        }
                    }
                } catch (ClientException | RuntimeException error) {
                    Pipe.complain(error);
                    Thread.sleep(500);
                }
            }
            return null;
        });
        return new Pipe.Client(null, () -> {
            running.set(false);
            loop.join();
            consumer.close();
        });
    }

    private static boolean handle(MessageView message) {
        ByteBuffer buffer = message.getBody();
        byte[] body = new byte[buffer.remaining()];
        buffer.get(body);
        return Pipe.handle(new Pipe.Incoming(message.getTopic(), message.getMessageGroup().orElse(null),
                Base64.getEncoder().encodeToString(body), message.getTag().orElse(null), message.getKeys(),
                message.getProperties(), message.getMessageId().toString(), message.getDeliveryAttempt(), null, null));
    }
}
