"""A bare gRPC connection, for calls that no stock client makes on demand."""

import hmac
import sys
import time
import uuid

import grpc
from stock import HERE, PATIENCE

sys.path.append(str(HERE.parents[1] / "proto"))
proto, services = grpc.protos_and_services("messaging.proto")

TOPIC, GROUP = {"name": "orders"}, {"name": "billing"}


class Rpc:
    def __init__(self, address: str, user: tuple[str, str] | None = None, options=(), **headers: str):
        # Channels to one address share their connection unless told otherwise.
        self.channel = grpc.insecure_channel(
            address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
        )
        self.stub = services.MessagingServiceStub(self.channel)
        self.headers = {"x-mq-client-id": "client", "x-mq-language": "JAVA"}
        self.headers |= {name.replace("_", "-"): value for name, value in headers.items()}
        if user:
            date = self.headers.setdefault("x-mq-date-time", time.strftime("%Y%m%dT%H%M%SZ"))
            signature = hmac.digest(user[1].encode(), date.encode(), "sha1").hex()
            self.headers["authorization"] = (
                f"MQv2-HMAC-SHA1 Credential={user[0]}, SignedHeaders=x-mq-date-time, Signature={signature}"
            )

    def close(self):
        self.channel.close()

    def start(self, method: str, request, timeout: float = PATIENCE):
        return getattr(self.stub, method)(
            request, metadata=list(self.headers.items()), timeout=timeout, wait_for_ready=True
        )

    def call(self, method: str, **fields):
        kind = proto.DESCRIPTOR.services_by_name["MessagingService"].methods_by_name[method].input_type.name
        request = getattr(proto, kind)(**fields)
        return self.start(method, iter([request]) if method == "Telemetry" else request)

    def send(self, key: str, body: bytes, **header):
        header = {"id": uuid.uuid4().hex, "key": key} | header
        return self.call("SendMessage", messages=[{"topic": TOPIC, "header": header, "body": body}])

    def poll(self, timeout: float = PATIENCE, **fields):
        """Starts a push consumer's receive."""
        queue = {"topic": TOPIC, "broker": {"name": "shard-0"}}
        defaults = {"group": GROUP, "queue": queue, "batch_size": 32, "renews": True, "attempt_id": uuid.uuid4().hex}
        return self.start("ReceiveMessage", proto.ReceiveRequest(**defaults | fields), timeout)

    def receive(self, seconds: int = 60, **fields) -> list:
        parts = list(self.poll(wait={"seconds": seconds}, **fields))
        assert parts[0].status.code in (proto.CODE_OK, proto.CODE_NO_MESSAGE), parts[0]
        return [part.message for part in parts if part.HasField("message")]

    def ack(self, message) -> int:
        return self.call("AckMessage", group=GROUP, entries=[{"receipt": message.header.receipt}]).status.code
