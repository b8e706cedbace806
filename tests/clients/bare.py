"""A Remoting consumer made of bare frames, which takes each step only when a test says so."""

import struct
from dataclasses import dataclass

from frames import Code, Frame
from stock import wait_for

JAVA_4 = 409
PULL_MOVED = 21
FIRST, LAST = "CONSUME_FROM_FIRST_OFFSET", "CONSUME_FROM_LAST_OFFSET"
QUEUE = {"topic": "orders", "brokerName": "shard-000", "queueId": 0}
PLACE = {"consumerGroup": "billing", "topic": "orders", "queueId": 0}


@dataclass
class Record:
    offset: int
    position: int
    body: str


def records(pulled: Frame) -> list[Record]:
    """The messages in the answer to a pull."""
    found, rest = [], pulled.body if pulled.code == 0 else b""
    while rest:
        size, offset, position, length = struct.unpack_from(">i16xqq48xi", rest)
        found.append(Record(offset, position, rest[88 : 88 + length].decode()))
        rest = rest[size:]
    return found


def bodies(pulled: Frame) -> list[str]:
    return [record.body for record in records(pulled)]


def first_offset(pulled: Frame) -> int | None:
    return next((record.offset for record in records(pulled)), None)


def moved_to(pulled: Frame) -> int | None:
    return int(pulled.fields["nextBeginOffset"]) if pulled.code == PULL_MOVED else None


class Member:
    """A consumer of group `billing` on the first queue of `orders`. With `joins`, it begins with a heartbeat."""

    def __init__(
        self, broker, name: str, *, tags="*", model="CLUSTERING", start=FIRST, pushed=True, joins=True, **sender
    ):
        self.broker, self.name, self.sender = broker, name, sender
        self.tags, self.model, self.start, self.pushed = tags, model, start, pushed
        self.reconnect()
        if joins:
            answer = self.heartbeat()
            assert answer.code == 0, answer.remark

    def reconnect(self):
        self.connection = self.broker.connect(**self.sender)

    def heartbeat(self) -> Frame:
        consumer = {
            "groupName": "billing",
            "consumeType": "CONSUME_PASSIVELY" if self.pushed else "CONSUME_ACTIVELY",
            "messageModel": self.model,
            "consumeFromWhere": self.start,
            "subscriptionDataSet": [{"topic": "orders", "subString": self.tags, "expressionType": "TAG"}],
        }
        return self.connection.call(Code.HEARTBEAT, {"clientID": self.name, "consumerDataSet": [consumer]})

    def leave(self):
        self.connection.call(Code.UNREGISTER, clientID=self.name, consumerGroup="billing")
        self.connection.close()

    def _locks(self):
        return {"consumerGroup": "billing", "clientId": self.name, "mqSet": [QUEUE]}

    def lock(self) -> bool:
        answer = self.connection.call(Code.LOCK, self._locks())
        return answer.code == 0 and answer.json()["lockOKMQSet"] == [QUEUE]

    def unlock(self):
        self.connection.start(Code.UNLOCK, self._locks(), one_way=True)
        self.sync()

    def commit(self, offset: int):
        self.connection.start(Code.COMMIT, one_way=True, commitOffset=offset, **PLACE)
        self.sync()

    def handle_up_to(self, offset: int):
        """Pulls from the group's progress, and commits `offset`."""
        assert offset - 1 in [record.offset for record in records(self.pull(self.progress()))]
        self.commit(offset)

    def sync(self):
        """Returns once the broker has dealt with the one-way requests before it."""
        self.connection.call(Code.MAX_OFFSET, topic="orders", queueId=0)

    def progress(self) -> int:
        """Where Java would begin: at the broker's answer, or without one at the end that `start` names."""
        answer = self.connection.call(Code.QUERY_PROGRESS, **PLACE)
        if answer.code != 0 and self.start == LAST:
            answer = self.connection.call(Code.MAX_OFFSET, topic="orders", queueId=0)
        return int(answer.fields["offset"])

    def peers(self) -> list[str]:
        return sorted(self.connection.call(Code.LIST_MEMBERS, consumerGroup="billing").json()["consumerIdList"])

    def start_pull(self, offset: int, commit: int = 0, wait: int = 0, most: int = 32) -> int:
        flags = {"sysFlag": bool(commit) + 2 * bool(wait), "commitOffset": commit, "suspendTimeoutMillis": wait}
        return self.connection.start(Code.PULL, queueOffset=offset, maxMsgNums=most, subVersion=0, **flags, **PLACE)

    def pull(self, offset: int, commit: int = 0, most: int = 32) -> Frame:
        return self.connection.reply(self.start_pull(offset, commit, most=most))

    def take(self) -> Frame:
        """Rebalances as a client with nothing cached does, until it has the queue. Returns its first pull's answer."""
        wait_for("the queue", lambda: self.heartbeat().code == 0 and self.name in self.peers() and self.lock())
        return self.pull(self.progress())
