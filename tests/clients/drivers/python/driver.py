"""Drives the Python gRPC client. tests/clients/README.md describes the lines."""

import base64
import itertools
import json
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import rocketmq

OPTIONS = json.loads(sys.argv[1])
THREADS = ThreadPoolExecutor(32)
NUMBERS = itertools.count(1)
HANDLING: dict[int, Future] = {}
STOPPING = threading.Event()


def say(**line):
    sys.stdout.buffer.write(json.dumps(line).encode() + b"\n")
    sys.stdout.buffer.flush()


def handle(message) -> bool:
    number = next(NUMBERS)
    answer = HANDLING[number] = Future()
    incoming = {
        "topic": message.topic,
        "key": message.message_group,
        "body": base64.b64encode(message.body).decode(),
        "tag": message.tag,
        "searchKeys": sorted(message.keys),
        "properties": dict(message.properties),
        "id": message.message_id,
        "attempt": message.delivery_attempt,
    }
    say(n=number, handle=incoming)
    return answer.result()


class Listener(rocketmq.MessageListener):
    def consume(self, message):
        return rocketmq.ConsumeResult.SUCCESS if handle(message) else rocketmq.ConsumeResult.FAILURE


def send(producer, number, outgoing):
    try:
        message = rocketmq.Message()
        message.topic, message.body = outgoing["topic"], base64.b64decode(outgoing["body"])
        for field, name in [("message_group", "key"), ("tag", "tag")]:
            if outgoing[name]:
                setattr(message, field, outgoing[name])
        for key in outgoing["searchKeys"]:
            message.keys = key
        for name, value in outgoing["properties"].items():
            message.add_property(name, value)
        say(n=number, sent={"id": producer.send(message).message_id})
    except Exception as error:
        say(n=number, error=repr(error))


def receive(consumer):
    while not STOPPING.is_set():
        try:
            for message in consumer.receive(16, 15) or []:
                if handle(message):
                    consumer.ack(message)
                else:
                    consumer.change_invisible_duration(message, 1)
        except Exception as error:
            say(complaint=repr(error))
            time.sleep(0.5)


def start():
    """Returns the client, and what must end before it is shut down."""
    credentials = rocketmq.Credentials(OPTIONS.get("accessKey"), OPTIONS.get("secretKey"))
    configuration = rocketmq.ClientConfiguration(OPTIONS["address"], credentials, OPTIONS.get("namespace", ""), 10)
    subscription = {OPTIONS["topic"]: rocketmq.FilterExpression(OPTIONS["filter"])}
    match OPTIONS["role"]:
        case "producer":
            client = rocketmq.Producer(configuration, (OPTIONS["topic"],))
        case "orderly":
            client = rocketmq.PushConsumer(configuration, OPTIONS["group"], Listener(), subscription)
        case _:
            client = rocketmq.SimpleConsumer(configuration, OPTIONS["group"], subscription, 5)
    client.startup()
    return client, [THREADS.submit(receive, client)] if OPTIONS["role"] == "simple" else []


def stop(client, loops):
    STOPPING.set()
    for loop in loops:
        loop.result()
    client.shutdown()


def main():
    try:
        client, loops = start()
    except Exception as error:
        say(n=0, error=repr(error))
        return
    say(ready=True)
    for line in map(json.loads, sys.stdin):
        if "stop" in line:
            THREADS.submit(stop, client, loops).add_done_callback(lambda done: os._exit(bool(done.exception())))
        elif "send" in line:
            THREADS.submit(send, client, line["n"], line["send"])
        else:
            HANDLING.pop(line["n"]).set_result(line["ok"])


main()
os._exit(1)
