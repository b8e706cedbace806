import com.google.gson.Gson;
import com.google.gson.JsonElement;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.Method;
import java.nio.charset.StandardCharsets;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Function;

/** The driver's end of the conversation with the test. tests/clients/README.md describes the lines. */
final class Pipe {
    record Options(String role, String address, String topic, String group, String filter, String accessKey,
            String secretKey, String namespace, boolean trace, Map<String, JsonElement> settings, List<String> moreTopics) {}

    record Outgoing(String topic, String key, String body, String tag, List<String> searchKeys,
            Map<String, String> properties, String mode, String selector, List<String> batch, int delayLevel,
            long deliverAt) {}

    record Incoming(String topic, String key, String body, String tag, Collection<String> searchKeys,
            Map<String, String> properties, String id, int attempt, Integer queue, Long offset) {}

    record Sent(String id, Integer queue, Long offset) {}

    /** What an application asks of its running consumer. */
    record Call(String name, int queue, long offset) {}

    interface Callee {
        void call(Call call) throws Exception;
    }

    /** A started producer or consumer. A consumer has no {@code send}, and only some have a {@code callee}. */
    record Client(Function<Outgoing, CompletableFuture<Sent>> send, AutoCloseable stop, Callee callee) {
        Client(Function<Outgoing, CompletableFuture<Sent>> send, AutoCloseable stop) {
            this(send, stop, null);
        }
    }

    interface Starter {
        Client start(Options options) throws Exception;
    }

    private record Line(long n, Outgoing send, Call call, boolean ok, boolean stop) {}

    private static final Gson JSON = new Gson();
    private static final PrintStream OUT =
            new PrintStream(new FileOutputStream(FileDescriptor.out), false, StandardCharsets.UTF_8);
    private static final ExecutorService THREADS = Executors.newCachedThreadPool();
    private static final AtomicLong NEXT = new AtomicLong();
    private static final Map<Long, CompletableFuture<Boolean>> HANDLING = new ConcurrentHashMap<>();

    private Pipe() {}

    static void serve(String[] arguments, Starter starter) throws IOException {
        System.setOut(System.err);
        CompletableFuture<Client> client = inThread(() -> starter.start(JSON.fromJson(arguments[0], Options.class)));
        client.whenComplete((started, error) -> say(error == null ? Map.of("ready", true) : failure(0, error)));
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String text = input.readLine(); text != null; text = input.readLine()) {
            Line line = JSON.fromJson(text, Line.class);
            if (line.stop) {
                inThread(() -> {
                    client.join().stop.close();
                    return null;
                }).whenComplete((none, error) -> Runtime.getRuntime().halt(error == null ? 0 : 1));
            } else if (line.send != null) {
                client.thenCompose(started -> started.send.apply(line.send)).whenComplete(
                        (sent, error) -> say(error == null ? Map.of("n", line.n, "sent", sent) : failure(line.n, error)));
            } else if (line.call != null) {
                inThread(() -> {
                    client.join().callee.call(line.call);
                    return null;
                }).whenComplete((none, error) -> say(error == null ? Map.of("n", line.n) : failure(line.n, error)));
            } else {
                HANDLING.remove(line.n).complete(line.ok);
            }
        }
        Runtime.getRuntime().halt(1);
    }

    /** Has the test handle a message, and returns whether that succeeded. */
    static boolean handle(Incoming message) {
        long n = NEXT.incrementAndGet();
        CompletableFuture<Boolean> answer = new CompletableFuture<>();
        HANDLING.put(n, answer);
        say(Map.of("n", n, "handle", message));
        return answer.join();
    }

    /** Tells the test of a failure that no send or start is waiting for. */
    static void complain(Throwable error) {
        say(Map.of("complaint", error.toString()));
    }

    static <T> CompletableFuture<T> inThread(Callable<T> work) {
        CompletableFuture<T> result = new CompletableFuture<>();
        THREADS.execute(() -> {
            try {
                result.complete(work.call());
            } catch (Exception | LinkageError error) {
                result.completeExceptionally(error);
            }
        });
        return result;
    }

    /** Calls {@code setName(value)} for each setting. Some parameter types moved between releases. */
    static void configure(Object client, Options options) throws ReflectiveOperationException {
        for (Map.Entry<String, JsonElement> setting : options.settings.entrySet()) {
            Method setter = List.of(client.getClass().getMethods()).stream()
                    .filter(method -> method.getName().equalsIgnoreCase("set" + setting.getKey()))
                    .findFirst().orElseThrow();
            setter.invoke(client, JSON.fromJson(setting.getValue(), setter.getParameterTypes()[0]));
        }
    }

    private static Map<String, Object> failure(long n, Throwable error) {
        StringBuilder causes = new StringBuilder();
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            causes.append(cause).append('\n');
        }
        return Map.of("n", n, "error", causes.toString());
    }

    private static synchronized void say(Map<String, ?> line) {
        OUT.println(JSON.toJson(line));
    }
}
