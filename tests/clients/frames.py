"""A bare Remoting connection, for requests that no stock client makes on demand."""

import base64
import hmac
import itertools
import json
import socket
import struct
from dataclasses import dataclass
from enum import IntEnum

import msgpack
from stock import PATIENCE


class Code(IntEnum):
    PULL = 11
    QUERY_PROGRESS = 14
    COMMIT = 15
    SEARCH_OFFSET = 29
    MAX_OFFSET = 30
    HEARTBEAT = 34
    UNREGISTER = 35
    SEND_BACK = 36
    LIST_MEMBERS = 38
    MEMBERS_CHANGED = 40
    LOCK = 41
    UNLOCK = 42
    ROUTE = 105
    RESET = 222
    SEND = 310
    SET_SHARDS = 20_100
    DECLARE_TOPIC = 20_101
    DECLARE_GROUP = 20_103
    DESCRIBE = 20_107


@dataclass
class Frame:
    code: int
    opaque: int
    is_reply: bool
    remark: str
    fields: dict[str, str]
    body: bytes

    def json(self):
        return json.loads(self.body)


def read_frame(stream) -> tuple[bytes, Frame] | None:
    """The next frame, as it came and decoded. It must have a JSON header."""
    if len(start := stream.read(8)) < 8:
        return None
    length, header_length = struct.unpack(">II", start)
    rest = stream.read(length - 4)
    header = json.loads(rest[:header_length])
    remark, fields = header.get("remark", ""), header.get("extFields") or {}
    frame = Frame(header["code"], header["opaque"], bool(header["flag"] & 1), remark, fields, rest[header_length:])
    return start + rest, frame


class Connection:
    """`requests` collects what the broker asked of us. `user` is an access key and its secret.

    `source` is the loopback address to connect from, for a caller that stands for another host.
    """

    def __init__(
        self,
        address: str,
        language: str = "JAVA",
        version: int = 479,
        user: tuple[str, str] | None = None,
        source: str = "",
    ):
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), PATIENCE, (source, 0))
        self.requests: list[Frame] = []
        self._stream = self.socket.makefile("rb")
        self._sender = {"language": language, "version": version}
        self._user = user
        self._opaques = itertools.count(1)
        self._replies: dict[int, Frame] = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._stream.close()
        self.socket.close()

    def start(self, code: int, body: bytes | dict = b"", *, one_way: bool = False, **fields) -> int:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        opaque, fields = next(self._opaques), {name: str(value) for name, value in fields.items()}
        if self._user:
            fields["AccessKey"] = self._user[0]
            signed = "".join(value for _, value in sorted(fields.items())).encode() + body
            fields["Signature"] = base64.b64encode(hmac.digest(self._user[1].encode(), signed, "sha1")).decode()
        header = {"code": code, "opaque": opaque, "flag": 2 * one_way, "extFields": fields} | self._sender
        header = json.dumps(header).encode()
        self.socket.sendall(struct.pack(">II", 4 + len(header) + len(body), len(header)) + header + body)
        return opaque

    def reply(self, opaque: int) -> Frame:
        while opaque not in self._replies:
            if not (read := read_frame(self._stream)):
                raise ConnectionError("the broker closed the connection")
            if (frame := read[1]).is_reply:
                self._replies[frame.opaque] = frame
            else:
                self.requests.append(frame)
        return self._replies.pop(opaque)

    def call(self, code: int, body: bytes | dict = b"", **fields) -> Frame:
        return self.reply(self.start(code, body, **fields))

    def send(self, body: bytes, **fields) -> Frame:
        """To the first queue of `orders`. The fields have the protocol's one-letter names."""
        return self.call(Code.SEND, body, **{"a": "p", "b": "orders", "e": 0, "f": 0, "g": 0, "h": 0} | fields)

    def native(self, code: int, **request):
        """One of OrderlyMQ's own requests, which must succeed."""
        reply = self.call(code, msgpack.packb(request))
        assert reply.code == 0, (reply.remark, reply.body)
        return msgpack.unpackb(reply.body)
