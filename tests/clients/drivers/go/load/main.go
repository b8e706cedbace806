// Sends, then consumes, a run of messages over one protocol. benches/alone.py measures the broker meanwhile.
//
// Arguments: PROTOCOL TOPIC MESSAGES BATCH. It prints a line when it has connected, when all are sent, and when all
// are consumed, and exits with an error if a key's messages come out of order.
package main

import (
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const (
	inFlight  = 64
	keys      = inFlight * 64
	bodyBytes = 1024
)

type message struct {
	key  string
	body []byte
}

type protocol interface {
	// send stores a batch from one lane. A lane has its own keys.
	send(lane int, batch []message)
	// consume starts to pass bodies to handle, and acknowledges them.
	consume(batch int, handle func(body []byte))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	topic, count, batch := os.Args[2], must(strconv.Atoi(os.Args[3])), must(strconv.Atoi(os.Args[4]))
	client := map[string]func(string) protocol{"remoting": newRemoting, "grpc": newGRPC, "http": newHTTP}[os.Args[1]](topic)
	filler := make([]byte, bodyBytes)
	for at := range filler {
		filler[at] = byte('a' + rand.IntN(26))
	}
	fmt.Println("connected")

	var lanes sync.WaitGroup
	for lane := range inFlight {
		lanes.Go(func() {
			var pending []message
			for number := lane; number < count; number += inFlight {
				body := append(fmt.Appendf(nil, "%09d", number), filler[9:]...)
				if pending = append(pending, message{strconv.Itoa(number % keys), body}); len(pending) == batch {
					client.send(lane, pending)
					pending = nil
				}
			}
		})
	}
	lanes.Wait()
	fmt.Println("sent")

	var rounds [keys]atomic.Int64
	var left sync.WaitGroup
	left.Add(count)
	client.consume(batch, func(body []byte) {
		number := must(strconv.Atoi(string(body[:9])))
		if rounds[number%keys].Add(1) != int64(number/keys+1) {
			log.Fatalf("message %d is out of order", number)
		}
		left.Done()
	})
	time.AfterFunc(5*time.Minute, func() { log.Fatal("some messages never came") })
	left.Wait()
	fmt.Println("consumed")
}
