package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"strconv"
	"sync"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
	v2 "github.com/apache/rocketmq-clients/golang/v5/protocol/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"
)

// Where benches/brokers.py starts the broker.
const host = "127.0.0.10"

// The topic has a queue for each lane, so that a Remoting consumer has as many pulls under way as the others.
type remoting struct {
	topic    string
	producer rocketmq.Producer
	first    *sync.Once
}

var nameServer = primitive.NewPassthroughResolver([]string{host + ":19876"})

func newRemoting(topic string) protocol {
	rlog.SetLogLevel("fatal")
	client := must(rocketmq.NewProducer(producer.WithNsResolver(nameServer), producer.WithSendMsgTimeout(time.Minute),
		producer.WithQueueSelector(producer.NewManualQueueSelector())))
	check(client.Start())
	return remoting{topic, client, new(sync.Once)}
}

func (r remoting) send(lane int, batch []message) {
	var messages []*primitive.Message
	for _, each := range batch {
		message := primitive.NewMessage(r.topic, each.body).WithShardingKey(each.key)
		message.WithProperty(primitive.PropertyUniqueClientMessageIdKeyIndex, rand.Text())
		message.Queue = &primitive.MessageQueue{Topic: r.topic, BrokerName: "shard-000", QueueId: lane}
		messages = append(messages, message)
	}
	send := func() { must(r.producer.SendSync(context.Background(), messages...)) }
	// While the client fetches the route for its first send, others would fail.
	r.first.Do(func() {
		send()
		send = func() {}
	})
	send()
}

func (r remoting) consume(batch int, handle func([]byte)) {
	client := must(rocketmq.NewPushConsumer(consumer.WithNsResolver(nameServer), consumer.WithGroupName(r.topic),
		consumer.WithInstance("consumer"), consumer.WithConsumerOrder(true), consumer.WithPullBatchSize(int32(batch)),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset)))
	listen := func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, message := range messages {
			handle(message.Body)
		}
		return consumer.ConsumeSuccess, nil
	}
	check(client.Subscribe(r.topic, consumer.MessageSelector{}, listen))
	check(client.Start())
}

// The stock gRPC client neither sends nor acknowledges in batches, so this uses its generated stubs.
type rpc struct {
	name    *v2.Resource
	stub    v2.MessagingServiceClient
	headers context.Context
}

func newGRPC(topic string) protocol {
	connection := must(grpc.NewClient(host+":8081", grpc.WithTransportCredentials(insecure.NewCredentials())))
	headers := metadata.AppendToOutgoingContext(context.Background(), "x-mq-client-id", "load", "x-mq-language", "GO")
	return rpc{&v2.Resource{Name: topic}, v2.NewMessagingServiceClient(connection), headers}
}

func expectOK(status *v2.Status) {
	if status.GetCode() != v2.Code_OK {
		log.Fatal(status)
	}
}

func (r rpc) send(_ int, batch []message) {
	var request v2.SendMessageRequest
	for _, each := range batch {
		header := &v2.SystemProperties{MessageId: rand.Text(), MessageGroup: &each.key}
		request.Messages = append(request.Messages, &v2.Message{Topic: r.name, SystemProperties: header, Body: each.body})
	}
	expectOK(must(r.stub.SendMessage(r.headers, &request)).Status)
}

func (r rpc) consume(batch int, handle func([]byte)) {
	minute := durationpb.New(time.Minute)
	request := &v2.ReceiveMessageRequest{Group: r.name, MessageQueue: &v2.MessageQueue{Topic: r.name},
		BatchSize: int32(batch), InvisibleDuration: minute, LongPollingTimeout: minute}
	loop(func() {
		stream := must(r.stub.ReceiveMessage(r.headers, request))
		ack := v2.AckMessageRequest{Group: r.name, Topic: r.name}
		for part, err := stream.Recv(); err != io.EOF; part, err = stream.Recv() {
			if message := must(part, err).GetMessage(); message != nil {
				handle(message.Body)
				ack.Entries = append(ack.Entries, &v2.AckMessageEntry{ReceiptHandle: *message.SystemProperties.ReceiptHandle})
			}
		}
		expectOK(must(r.stub.AckMessage(r.headers, &ack)).Status)
	})
}

type web struct {
	topic  string
	client http.Client
}

type object = map[string]any

func newHTTP(topic string) protocol {
	return web{topic, http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: inFlight}}}
}

func (w web) post(path string, request object) []byte {
	reply := must(w.client.Post("http://"+host+":8080/v1/"+path, "application/json", bytes.NewReader(must(json.Marshal(request)))))
	defer reply.Body.Close()
	body := must(io.ReadAll(reply.Body))
	if reply.StatusCode != http.StatusOK {
		log.Fatal(strconv.Itoa(reply.StatusCode), string(body))
	}
	return body
}

func (w web) send(_ int, batch []message) {
	var messages []object
	for _, each := range batch {
		messages = append(messages, object{"key": each.key, "body": string(each.body)})
	}
	w.post("topics/"+w.topic+"/send", object{"messages": messages})
}

func (w web) consume(batch int, handle func([]byte)) {
	loop(func() {
		var reply struct {
			Messages []struct{ Body, Receipt string }
		}
		check(json.Unmarshal(w.post("groups/"+w.topic+"/receive", object{"topic": w.topic, "maxMessages": batch}), &reply))
		outcomes := []object{}
		for _, message := range reply.Messages {
			handle([]byte(message.Body))
			outcomes = append(outcomes, object{"receipt": message.Receipt, "outcome": "done"})
		}
		w.post("groups/"+w.topic+"/settle", object{"outcomes": outcomes})
	})
}

// loop repeats a step in each lane until the process ends.
func loop(step func()) {
	for range inFlight {
		go func() {
			for {
				step()
			}
		}()
	}
}
