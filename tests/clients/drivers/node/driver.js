// Drives the Node.js gRPC client. tests/clients/README.md describes the lines.
const { Buffer } = require('node:buffer');
const process = require('node:process');
const readline = require('node:readline');
const { setTimeout: sleep } = require('node:timers/promises');
const { ConsumeResult, Producer, PushConsumer, SimpleConsumer } = require('rocketmq-client-nodejs');

const options = JSON.parse(process.argv[2]);
const handling = new Map();
let lastNumber = 0;
let stopping = false;

const say = line => process.stdout.write(`${JSON.stringify(line)}\n`);

function handle(message) {
  const n = ++lastNumber;
  say({
    n,
    handle: {
      topic: message.topic,
      key: message.messageGroup,
      body: message.body.toString('base64'),
      tag: message.tag,
      searchKeys: message.keys,
      properties: Object.fromEntries(message.properties),
      id: message.messageId,
      attempt: message.deliveryAttempt,
    },
  });
  return new Promise(resolve => handling.set(n, resolve));
}

async function send(producer, outgoing) {
  const receipt = await producer.send({
    topic: outgoing.topic,
    body: Buffer.from(outgoing.body, 'base64'),
    messageGroup: outgoing.key ?? undefined,
    tag: outgoing.tag ?? undefined,
    keys: outgoing.searchKeys,
    properties: new Map(Object.entries(outgoing.properties)),
  });
  return { id: receipt.messageId };
}

async function receive(consumer) {
  while (!stopping) {
    try {
      for (const message of await consumer.receive(16, 15000)) {
        await (await handle(message) ? consumer.ack(message) : consumer.changeInvisibleDuration(message, 1000));
      }
    } catch (error) {
      say({ complaint: String(error) });
      await sleep(500);
    }
  }
}

async function start() {
  const common = {
    endpoints: options.address,
    namespace: options.namespace ?? '',
    requestTimeout: 10000,
    sessionCredentials: options.accessKey && { accessKey: options.accessKey, accessSecret: options.secretKey },
  };
  const consuming = { ...common, consumerGroup: options.group, subscriptions: new Map([[options.topic, options.filter]]) };
  const consume = async message => (await handle(message) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE);
  const client = {
    producer: () => new Producer({ ...common, topic: options.topic }),
    orderly: () => new PushConsumer({ ...consuming, messageListener: { consume } }),
    simple: () => new SimpleConsumer({ ...consuming, awaitDuration: 5000 }),
  }[options.role]();
  await client.startup();
  return { client, loop: options.role === 'simple' && receive(client) };
}

const started = start();
started.then(() => say({ ready: true }), error => say({ n: 0, error: String(error) }));

readline.createInterface({ input: process.stdin }).on('close', () => process.exit(1)).on('line', async text => {
  const line = JSON.parse(text);
  const { client, loop } = await started;
  if (line.stop) {
    stopping = true;
    await loop;
    await client.shutdown();
    process.exit(0);
  } else if (line.send) {
    send(client, line.send).then(sent => say({ n: line.n, sent }), error => say({ n: line.n, error: String(error) }));
  } else {
    handling.get(line.n)(line.ok);
    handling.delete(line.n);
  }
});
