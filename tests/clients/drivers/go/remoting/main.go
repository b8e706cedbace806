// Drives the Go Remoting client.
package main

import (
	"context"
	"errors"
	"strings"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"

	"drivers/pipe"
)

func main() {
	pipe.Serve(func(options pipe.Options) (pipe.Client, error) {
		if err := rlog.SetOutputPath("client.log"); err != nil {
			return pipe.Client{}, err
		}
		if options.Role == "producer" {
			return startProducer(options)
		}
		return startConsumer(options)
	})
}

func credentials(options pipe.Options) primitive.Credentials {
	return primitive.Credentials{AccessKey: options.AccessKey, SecretKey: options.SecretKey}
}

func resolver(options pipe.Options) primitive.NsResolver {
	return primitive.NewPassthroughResolver([]string{options.Address})
}

func startProducer(options pipe.Options) (pipe.Client, error) {
	settings := []producer.Option{producer.WithNsResolver(resolver(options)), producer.WithGroupName(options.Group),
		producer.WithCredentials(credentials(options)), producer.WithNamespace(options.Namespace),
		producer.WithSendMsgTimeout(30 * time.Second), producer.WithQueueSelector(producer.NewHashQueueSelector())}
	if options.Trace {
		settings = append(settings, producer.WithTrace(&primitive.TraceConfig{Resolver: resolver(options)}))
	}
	client, err := rocketmq.NewProducer(settings...)
	if err != nil {
		return pipe.Client{}, err
	}
	send := func(outgoing pipe.Outgoing) (pipe.Sent, error) {
		messages := []*primitive.Message{message(outgoing, outgoing.Body)}
		if outgoing.Mode == "batch" {
			messages = nil
			for _, body := range outgoing.Batch {
				messages = append(messages, message(outgoing, body))
			}
		}
		if outgoing.Mode == "oneway" {
			return pipe.Sent{}, client.SendOneWay(context.Background(), messages...)
		}
		result, err := client.SendSync(context.Background(), messages...)
		if err != nil {
			return pipe.Sent{}, err
		}
		if result.Status != primitive.SendOK {
			return pipe.Sent{}, errors.New(result.String())
		}
		return pipe.Sent{ID: result.MsgID, Queue: &result.MessageQueue.QueueId, Offset: result.QueueOffset}, nil
	}
	return pipe.Client{Send: send, Stop: client.Shutdown}, client.Start()
}

func message(outgoing pipe.Outgoing, body []byte) *primitive.Message {
	message := primitive.NewMessage(outgoing.Topic, body).WithShardingKey(outgoing.Key).WithTag(outgoing.Tag)
	message.WithKeys(outgoing.SearchKeys)
	if outgoing.DelayLevel > 0 {
		message.WithDelayTimeLevel(outgoing.DelayLevel)
	}
	for name, value := range outgoing.Properties {
		message.WithProperty(name, value)
	}
	return message
}

func startConsumer(options pipe.Options) (pipe.Client, error) {
	settings := []consumer.Option{consumer.WithNsResolver(resolver(options)), consumer.WithGroupName(options.Group),
		consumer.WithCredentials(credentials(options)), consumer.WithNamespace(options.Namespace),
		consumer.WithConsumerOrder(options.Role == "orderly")}
	if limit := options.Settings.MaxReconsumeTimes; limit != nil {
		settings = append(settings, consumer.WithMaxReconsumeTimes(*limit))
	}
	if options.Settings.ConsumeFromWhere == "CONSUME_FROM_FIRST_OFFSET" {
		settings = append(settings, consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	}
	if options.Settings.MessageModel == "BROADCASTING" {
		settings = append(settings, consumer.WithConsumerModel(consumer.BroadCasting))
	}
	if name := options.Settings.InstanceName; name != "" {
		settings = append(settings, consumer.WithInstance(name))
	}
	if options.Trace {
		settings = append(settings, consumer.WithTrace(&primitive.TraceConfig{Resolver: resolver(options)}))
	}
	client, err := rocketmq.NewPushConsumer(settings...)
	if err != nil {
		return pipe.Client{}, err
	}
	selector := consumer.MessageSelector{Type: consumer.TAG, Expression: options.Filter}
	for _, topic := range append(options.MoreTopics, options.Topic) {
		err = errors.Join(err, client.Subscribe(topic, selector, listen))
	}
	return pipe.Client{Stop: client.Shutdown}, errors.Join(err, client.Start())
}

func listen(ctx context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
	for _, message := range messages {
		key, tag := message.GetShardingKey(), message.GetTags()
		if key == "" {
			key = message.GetProperty("__SHARDINGKEY")
		}
		if pipe.Handle(pipe.Incoming{Topic: message.Topic, Key: &key, Body: message.Body, Tag: &tag,
			SearchKeys: strings.Fields(message.GetKeys()), Properties: message.GetProperties(), ID: message.MsgId,
			Attempt: message.ReconsumeTimes + 1, Queue: &message.Queue.QueueId, Offset: message.QueueOffset}) {
			continue
		}
		orderly, ok := primitive.GetOrderlyCtx(ctx)
		if !ok {
			return consumer.ConsumeRetryLater, nil
		}
		// The client pauses between attempts only if told to here.
		orderly.SuspendCurrentQueueTimeMillis = int(time.Second.Milliseconds())
		return consumer.SuspendCurrentQueueAMoment, nil
	}
	return consumer.ConsumeSuccess, nil
}
