// Package pipe is the driver's end of the conversation with the test. tests/clients/README.md describes the lines.
package pipe

import (
	"encoding/json"
	"log"
	"os"
	"sync"
	"sync/atomic"
)

// Options say which client to start.
type Options struct {
	Role, Address, Topic, Group, Filter, AccessKey, SecretKey, Namespace string
	MoreTopics                                                           []string
	Trace                                                                bool
	Settings                                                             struct {
		MaxReconsumeTimes                            *int32
		ConsumeFromWhere, MessageModel, InstanceName string
	}
}

// Outgoing is a message to send.
type Outgoing struct {
	Topic, Key, Tag, Mode string
	Body                  []byte
	SearchKeys            []string
	Properties            map[string]string
	Batch                 [][]byte
	DelayLevel            int
}

// Incoming is a message to handle.
type Incoming struct {
	Topic      string            `json:"topic"`
	Key        *string           `json:"key"`
	Body       []byte            `json:"body"`
	Tag        *string           `json:"tag"`
	SearchKeys []string          `json:"searchKeys"`
	Properties map[string]string `json:"properties"`
	ID         string            `json:"id"`
	Attempt    int32             `json:"attempt"`
	Queue      *int              `json:"queue"`
	Offset     int64             `json:"offset"`
}

// Sent is the broker's answer to a send.
type Sent struct {
	ID     string `json:"id"`
	Queue  *int   `json:"queue"`
	Offset int64  `json:"offset"`
}

// Client is a started producer or consumer. A consumer has no Send.
type Client struct {
	Send func(Outgoing) (Sent, error)
	Stop func() error
}

type object = map[string]any

var (
	lastNumber atomic.Int64
	handling   sync.Map
	writing    sync.Mutex
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func say(line object) {
	writing.Lock()
	defer writing.Unlock()
	check(json.NewEncoder(os.Stdout).Encode(line))
}

// Handle has the test handle a message, and returns whether that succeeded.
func Handle(message Incoming) bool {
	n, answer := lastNumber.Add(1), make(chan bool, 1)
	handling.Store(n, answer)
	say(object{"n": n, "handle": message})
	return <-answer
}

// Complain tells the test of a failure that no send or start is waiting for.
func Complain(err error) {
	say(object{"complaint": err.Error()})
}

// Serve starts the client and obeys the test until the process ends.
func Serve(start func(Options) (Client, error)) {
	var options Options
	check(json.Unmarshal([]byte(os.Args[1]), &options))
	client, err := start(options)
	if err != nil {
		say(object{"n": 0, "error": err.Error()})
		return
	}
	say(object{"ready": true})
	for input := json.NewDecoder(os.Stdin); ; {
		var line struct {
			N        int64
			Send     *Outgoing
			OK, Stop bool
		}
		check(input.Decode(&line))
		switch {
		case line.Stop:
			go func() {
				check(client.Stop())
				os.Exit(0)
			}()
		case line.Send != nil:
			go func() {
				if sent, err := client.Send(*line.Send); err != nil {
					say(object{"n": line.N, "error": err.Error()})
				} else {
					say(object{"n": line.N, "sent": sent})
				}
			}()
		default:
			answer, _ := handling.LoadAndDelete(line.N)
			answer.(chan bool) <- line.OK
		}
	}
}
