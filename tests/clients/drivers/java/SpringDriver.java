import java.io.IOException;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.ConsumeMode;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.autoconfigure.RocketMQAutoConfiguration;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQPushConsumerLifecycleListener;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.springframework.boot.autoconfigure.ImportAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.messaging.support.MessageBuilder;

/** Drives rocketmq-spring as a Spring Boot application. */
@ImportAutoConfiguration(RocketMQAutoConfiguration.class)
class SpringDriver {
    @RocketMQMessageListener(topic = "${driver.topic}", consumerGroup = "${driver.group}", consumeMode = ConsumeMode.ORDERLY)
    static class Listener implements RocketMQListener<MessageExt>, RocketMQPushConsumerLifecycleListener {
        @Override
        public void prepareStart(DefaultMQPushConsumer consumer) {
            // On a busy machine, the client uses its default of 3 s up loading its own classes.
            consumer.setMqClientApiTimeout(30_000);
        }

        @Override
        public void onMessage(MessageExt message) {
            if (!RemotingDriver.handle(message)) {
                throw new IllegalStateException("the test failed this message");
            }
        }
    }

    public static void main(String[] arguments) throws IOException {
        Pipe.serve(arguments, options -> {
            Map<String, Object> properties = new HashMap<>(Map.of("rocketmq.name-server", options.address()));
            if (options.accessKey() != null) {
                for (String side : List.of("producer", "consumer")) {
                    properties.put("rocketmq." + side + ".access-key", options.accessKey());
                    properties.put("rocketmq." + side + ".secret-key", options.secretKey());
                }
            }
            SpringApplicationBuilder application = new SpringApplicationBuilder(SpringDriver.class);
            if (!options.role().equals("producer")) {
                properties.putAll(Map.of("driver.topic", options.topic(), "driver.group", options.group()));
                return new Pipe.Client(null, application.sources(Listener.class).properties(properties).run());
            }
            properties.put("rocketmq.producer.group", options.group());
            properties.put("rocketmq.producer.send-message-timeout", 30_000);
            ConfigurableApplicationContext context = application.properties(properties).run();
            RocketMQTemplate template = context.getBean(RocketMQTemplate.class);
            return new Pipe.Client(outgoing -> Pipe.inThread(() -> RemotingDriver.sent(template.syncSendOrderly(
                    outgoing.tag() == null ? outgoing.topic() : outgoing.topic() + ":" + outgoing.tag(),
                    MessageBuilder.withPayload(Base64.getDecoder().decode(outgoing.body()))
                            .copyHeaders(outgoing.properties()).build(),
                    outgoing.key()))), context);
        });
    }
}
