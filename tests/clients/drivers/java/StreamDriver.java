import java.io.IOException;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.cloud.stream.function.StreamBridge;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.messaging.Message;
import org.springframework.messaging.MessageHeaders;
import org.springframework.messaging.support.MessageBuilder;

/** Drives Spring Cloud Stream's RocketMQ binder, with a partitioned producer or an orderly consumer. */
@EnableAutoConfiguration
class StreamDriver {
    private static final String STREAM = "spring.cloud.stream.";

    static class Listener {
        @Bean
        Consumer<Message<byte[]>> handle() {
            return message -> {
                MessageHeaders headers = message.getHeaders();
                if (!Pipe.handle(new Pipe.Incoming(headers.get("ROCKET_MQ_TOPIC", String.class), null,
                        Base64.getEncoder().encodeToString(message.getPayload()), null, List.of(), Map.of(),
                        headers.get("ROCKET_MQ_MESSAGE_ID", String.class), 1,
                        headers.get("ROCKET_MQ_QUEUE_ID", Integer.class), null))) {
                    throw new IllegalStateException("the test failed this message");
                }
            };
        }
    }

    public static void main(String[] arguments) throws IOException {
        Pipe.serve(arguments, options -> {
            Map<String, Object> properties = new HashMap<>();
            properties.put(STREAM + "rocketmq.binder.name-server", options.address());
            if (options.accessKey() != null) {
                properties.put(STREAM + "rocketmq.binder.access-key", options.accessKey());
                properties.put(STREAM + "rocketmq.binder.secret-key", options.secretKey());
            }
            SpringApplicationBuilder application = new SpringApplicationBuilder(StreamDriver.class);
            if (!options.role().equals("producer")) {
                properties.put(STREAM + "bindings.handle-in-0.destination", options.topic());
                properties.put(STREAM + "bindings.handle-in-0.group", options.group());
                properties.put(STREAM + "rocketmq.bindings.handle-in-0.consumer.push.orderly", true);
                return new Pipe.Client(null, application.sources(Listener.class).properties(properties).run());
            }
            properties.put(STREAM + "output-bindings", "send");
            properties.put(STREAM + "bindings.send-out-0.destination", options.topic());
            properties.put(STREAM + "bindings.send-out-0.producer.partition-key-expression", "headers['order']");
            properties.put(STREAM + "rocketmq.bindings.send-out-0.producer.group", options.group());
            properties.put(STREAM + "rocketmq.bindings.send-out-0.producer.send-msg-timeout", 30_000);
            ConfigurableApplicationContext context = application.properties(properties).run();
            StreamBridge bridge = context.getBean(StreamBridge.class);
            return new Pipe.Client(outgoing -> Pipe.inThread(() -> {
                byte[] body = Base64.getDecoder().decode(outgoing.body());
                if (!bridge.send("send-out-0", MessageBuilder.withPayload(body).setHeader("order", outgoing.key()).build())) {
                    throw new IllegalStateException("the binder did not take the message");
                }
                return new Pipe.Sent(null, null, null);
            }), context);
        });
    }
}
