// Drives the Go gRPC client, with its default of TLS.
package main

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	rocketmq "github.com/apache/rocketmq-clients/golang/v5"
	"github.com/apache/rocketmq-clients/golang/v5/credentials"

	"drivers/pipe"
)

// On a busy machine, the default of 3 s can run out while a client starts.
const requestTimeout = 10 * time.Second

func main() {
	pipe.Serve(func(options pipe.Options) (pipe.Client, error) {
		config := &rocketmq.Config{Endpoint: options.Address, NameSpace: options.Namespace, ConsumerGroup: options.Group,
			Credentials: &credentials.SessionCredentials{AccessKey: options.AccessKey, AccessSecret: options.SecretKey}}
		subscription := map[string]*rocketmq.FilterExpression{options.Topic: rocketmq.NewFilterExpression(options.Filter)}
		switch options.Role {
		case "producer":
			return startProducer(config, options.Topic)
		case "orderly":
			return startPush(config, subscription)
		default:
			return startSimple(config, subscription)
		}
	})
}

func startProducer(config *rocketmq.Config, topic string) (pipe.Client, error) {
	client, err := rocketmq.NewProducer(config, rocketmq.WithTopics(topic))
	if err != nil {
		return pipe.Client{}, err
	}
	client.SetRequestTimeout(requestTimeout)
	send := func(outgoing pipe.Outgoing) (pipe.Sent, error) {
		message := &rocketmq.Message{Topic: outgoing.Topic, Body: outgoing.Body}
		message.SetKeys(outgoing.SearchKeys...)
		if outgoing.Key != "" {
			message.SetMessageGroup(outgoing.Key)
		}
		if outgoing.Tag != "" {
			message.SetTag(outgoing.Tag)
		}
		for name, value := range outgoing.Properties {
			message.AddProperty(name, value)
		}
		receipts, err := client.Send(context.Background(), message)
		if err != nil {
			return pipe.Sent{}, err
		}
		return pipe.Sent{ID: receipts[0].MessageID, Offset: receipts[0].Offset}, nil
	}
	return pipe.Client{Send: send, Stop: client.GracefulStop}, client.Start()
}

func startPush(config *rocketmq.Config, subscription map[string]*rocketmq.FilterExpression) (pipe.Client, error) {
	listener := &rocketmq.FuncMessageListener{Consume: func(message *rocketmq.MessageView) rocketmq.ConsumerResult {
		if handle(message) {
			return rocketmq.SUCCESS
		}
		return rocketmq.FAILURE
	}}
	client, err := rocketmq.NewPushConsumer(config, rocketmq.WithPushAwaitDuration(5*time.Second),
		rocketmq.WithPushSubscriptionExpressions(subscription), rocketmq.WithPushMessageListener(listener))
	if err != nil {
		return pipe.Client{}, err
	}
	client.SetRequestTimeout(requestTimeout)
	return pipe.Client{Stop: client.GracefulStop}, client.Start()
}

func startSimple(config *rocketmq.Config, subscription map[string]*rocketmq.FilterExpression) (pipe.Client, error) {
	client, err := rocketmq.NewSimpleConsumer(config, rocketmq.WithSimpleAwaitDuration(5*time.Second),
		rocketmq.WithSimpleSubscriptionExpressions(subscription))
	if err == nil {
		client.SetRequestTimeout(requestTimeout)
		err = client.Start()
	}
	if err != nil {
		return pipe.Client{}, err
	}
	var stopping atomic.Bool
	var loop sync.WaitGroup
	loop.Go(func() {
		for !stopping.Load() {
			// This client reports an empty poll as an error.
			if err := receive(client); err != nil && !strings.Contains(err.Error(), "MESSAGE_NOT_FOUND") {
				pipe.Complain(err)
				time.Sleep(500 * time.Millisecond)
			}
		}
	})
	return pipe.Client{Stop: func() error {
		stopping.Store(true)
		loop.Wait()
		return client.GracefulStop()
	}}, nil
}

func receive(client rocketmq.SimpleConsumer) error {
	messages, err := client.Receive(context.Background(), 16, 15*time.Second)
	for _, message := range messages {
		if err != nil {
			break
		}
		if handle(message) {
			err = client.Ack(context.Background(), message)
		} else {
			err = client.ChangeInvisibleDuration(message, time.Second)
		}
	}
	return err
}

func handle(message *rocketmq.MessageView) bool {
	return pipe.Handle(pipe.Incoming{Topic: message.GetTopic(), Key: message.GetMessageGroup(), Body: message.GetBody(),
		Tag: message.GetTag(), SearchKeys: message.GetKeys(), Properties: message.GetProperties(),
		ID: message.GetMessageId(), Attempt: message.GetDeliveryAttempt(), Offset: message.GetOffset()})
}
