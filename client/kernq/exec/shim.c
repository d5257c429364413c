// An OpenCL driver that knows nothing of OpenCL. It sends each call's raw arguments to `kernq exec`,
// which reads and writes this process's memory itself, and answers. `peer.py` is the other end.
//
// All threads' calls go down one stream, so that they have one order. Each thread has a socket of
// its own for answers. A call like one that `kernq exec` has said may be repeated gets no answer.

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

typedef uint64_t word;

enum { FUNCTIONS = 256, ARGUMENTS = 14, SPANS = 4, MOST_SPAN = 4096, KEYS = 1 << 14 };
enum { HANDLE_BYTES = 1 << 18, MOST_ANSWER = 24, GATHER_MICROSECONDS = 500, FRESH = 2 };
enum { HELLO = FUNCTIONS, NEW_THREAD, END_THREAD, NEXT_CALLBACKS };
enum { ICD_GET_PLATFORMS = 0, GET_PLATFORM_INFO = 1, GET_FUNCTION = 65 };
enum { RETURN, CALL };
enum { ONCE, REPEAT_ALIKE, REPEAT_SAME };

struct request {
    uint32_t function, size;
    word thread;  // 0 if no answer is awaited
    word arguments[ARGUMENTS];
};

// RETURN has a result, how the call may be repeated, and the number of CALLs that follow it.
struct order {
    word kind, function, arguments[6];
};

// How to repeat a function. Two calls are alike if they agree in `keyed` arguments and spans.
struct rule {
    uint16_t keyed, narrow;  // a bit for each argument
    uint8_t count;           // of its arguments, or 0 if there is no rule
    uint8_t urgent;          // An urgent call is sent without waiting for the next.
    uint8_t event;           // the argument through which it returns one, if not 0
    uint8_t answer;          // for a query, the first of three: its answer's room, place and size
    uint8_t sets;            // It sets what its first two arguments name, so once is enough.
    uint8_t releases;        // It releases the event that its first argument names.
    struct span {
        uint8_t pointer, count, unit, keyed;
    } spans[SPANS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_socket;
static int stream = -1, memory = -1;
static struct rule rules[FUNCTIONS];
static struct repeat {
    word key;
    char answer[MOST_ANSWER];
} repeatable[KEYS];
static word settings[KEYS];  // the key of the latest call that set each thing
static char unsent[1 << 16];
static size_t unsent_size;
static size_t fresh_events[FRESH];  // where the latest lie in `unsent`, if not 0
static int gathering, has_courier;
static sem_t courier_bell;
static word *next_handle, *last_handle;

static word forward(uint32_t function, const word *arguments);

// No function has more arguments, and to read those that a caller did not pass does no harm.
#define STUB(n)                                                                                 \
    static word stub_##n(word a, word b, word c, word d, word e, word f, word g, word h, word i, \
                         word j, word k, word l, word m, word o) {                              \
        return forward(0x##n, (word[]){a, b, c, d, e, f, g, h, i, j, k, l, m, o});              \
    }
#define NAME(n) stub_##n,
#define ROW(X, r)                                                                         \
    X(r##0) X(r##1) X(r##2) X(r##3) X(r##4) X(r##5) X(r##6) X(r##7) X(r##8) X(r##9) X(r##a) \
    X(r##b) X(r##c) X(r##d) X(r##e) X(r##f)
#define ALL(X)                                                                              \
    ROW(X, 0) ROW(X, 1) ROW(X, 2) ROW(X, 3) ROW(X, 4) ROW(X, 5) ROW(X, 6) ROW(X, 7) ROW(X, 8) \
    ROW(X, 9) ROW(X, a) ROW(X, b) ROW(X, c) ROW(X, d) ROW(X, e) ROW(X, f)

ALL(STUB)
static void *const dispatch[FUNCTIONS] = {ALL(NAME)};
static const void *const platform_and_device[] = {dispatch, dispatch};

static void give_up(void) {
    static const char text[] = "kernq exec has ended, so this process cannot reach the device.\n";
    ssize_t written = write(STDERR_FILENO, text, sizeof text - 1);
    (void)written;
    _exit(EXIT_FAILURE);
}

static void send_all(int socket, const void *data, size_t size, const int *files, size_t count) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(2 * sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(count * sizeof(int)),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS}};
    struct iovec rest = {(void *)data, size};
    struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1, .msg_control = &control};
    if (count) {
        memcpy(CMSG_DATA(&control.header), files, count * sizeof(int));
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    while (rest.iov_len) {
        ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) give_up();
        rest = (struct iovec){(char *)rest.iov_base + sent, rest.iov_len - sent};
        message.msg_controllen = 0;
    }
}

static int receive(int socket, void *into, size_t size) {
    while (size) {
        ssize_t got = read(socket, into, size);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return 0;
        into = (char *)into + got, size -= got;
    }
    return 1;
}

static void flush(void) {
    send_all(stream, unsent, unsent_size, NULL, 0);
    unsent_size = 0;
    memset(fresh_events, 0, sizeof fresh_events);
}

// A system call for each launch would cost more than the launch. So the first goes at once, and
// those that follow it closely are gathered for the courier.
static void flush_soon(void) {
    if (gathering) return;
    flush();
    if ((gathering = has_courier)) sem_post(&courier_bell);
}

static void *run_courier(void *nothing) {
    for (int busy = 0; busy || !sem_wait(&courier_bell) || errno == EINTR;) {
        usleep(GATHER_MICROSECONDS);
        pthread_mutex_lock(&lock);
        busy = gathering = unsent_size > 0;
        flush();
        pthread_mutex_unlock(&lock);
    }
    return nothing;
}

static void append(const void *data, size_t size) {
    if (unsent_size + size > sizeof unsent) flush();
    if (size) memcpy(unsent + unsent_size, data, size);
    unsent_size += size;
}

static void tell(struct request request, const int *files, size_t count) {
    flush();
    send_all(stream, &request, sizeof request, files, count);
}

static void end_thread(void *socket) {
    pthread_mutex_lock(&lock);
    append(&(struct request){END_THREAD, 0, (word)socket, {0}}, sizeof(struct request));
    close((intptr_t)socket - 1);
    pthread_mutex_unlock(&lock);
}

static void *run_callbacks(void *nothing) {
    while (forward(NEXT_CALLBACKS, (word[ARGUMENTS]){0})) continue;
    return nothing;
}

// A forked child starts afresh, with a connection of its own.
static void forget_parent(void) {
    close(stream), close(memory);
    memset(fresh_events, 0, sizeof fresh_events);
    stream = -1, unsent_size = gathering = 0, next_handle = last_handle = NULL;
    memset(repeatable, 0, sizeof repeatable), memset(settings, 0, sizeof settings);
    pthread_setspecific(thread_socket, NULL);
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&thread_socket, end_thread);
    pthread_atfork(NULL, NULL, forget_parent);
}

static void say_hello(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *path = getenv("KERNQ_EXEC_SOCKET");
    strncpy(address.sun_path, path ? path : "", sizeof address.sun_path - 1);
    stream = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    memory = memfd_create("kernq", MFD_CLOEXEC);
    if (memory < 0 || connect(stream, (struct sockaddr *)&address, sizeof address)) give_up();

    struct ucred parent;
    if (!getsockopt(stream, SOL_SOCKET, SO_PEERCRED, &parent, &(socklen_t){sizeof parent}))
        prctl(PR_SET_PTRACER, parent.pid);
    tell((struct request){HELLO, 0, 0,
                          {(word)dispatch, (word)platform_and_device, (word)rules, (word)mmap,
                           (word)munmap, memory}},
         (int[]){memory, STDOUT_FILENO}, 2);

    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&thread, NULL, run_callbacks, NULL)) pthread_detach(thread);
    sem_init(&courier_bell, 0, 0);
    if ((has_courier = !pthread_create(&thread, NULL, run_courier, NULL))) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// A thread is known by its socket's number, plus one.
static word this_thread(void) {
    word thread = (word)pthread_getspecific(thread_socket);
    if (!thread) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) give_up();
        pthread_setspecific(thread_socket, (void *)(thread = ends[0] + 1));
        tell((struct request){NEW_THREAD, 0, thread, {0}}, &ends[1], 1);
        close(ends[1]);
    }
    return thread;
}

// A handle points to a word that points to `dispatch`. `memory` starts with many such words.
static word new_handle(void) {
    if (next_handle == last_handle) {
        next_handle = mmap(NULL, HANDLE_BYTES, PROT_READ, MAP_SHARED, memory, 0);
        if (next_handle == MAP_FAILED) give_up();
        last_handle = next_handle + HANDLE_BYTES / sizeof(word);
    }
    return (word)next_handle++;
}

static word mix(word key, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) key = (key ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return key;
}

static size_t span_size(struct span span, const word *arguments) {
    return arguments[span.pointer] ? (size_t)(uint32_t)arguments[span.count] * span.unit : 0;
}

static word key_of(uint32_t function, const word *arguments, int exact) {
    const struct rule *rule = &rules[function];
    word key = mix(0xcbf29ce484222325 + exact, &function, sizeof function);
    for (int i = 0; i < ARGUMENTS; i++)
        if (rule->keyed >> i & 1) key = mix(key, &arguments[i], rule->narrow >> i & 1 ? 4 : 8);
    for (const struct span *span = rule->spans; span < rule->spans + SPANS && span->unit; span++) {
        size_t size = span_size(*span, arguments);
        if (size > MOST_SPAN) return 0;
        key = mix(key, &(char){!arguments[span->pointer]}, 1);
        if (span->keyed || exact) key = mix(key, (void *)arguments[span->pointer], size);
    }
    return key;
}

static struct repeat *place_of(word key) { return &repeatable[(key ^ key >> 32) % KEYS]; }

static const struct repeat *recall(uint32_t function, const word *arguments) {
    for (int exact = 0; function < FUNCTIONS && rules[function].count && exact < 2; exact++) {
        word key = key_of(function, arguments, exact);
        if (key && place_of(key)->key == key) return place_of(key);
    }
    return NULL;
}

static void remember(uint32_t function, const word *arguments, int exact) {
    const word key = key_of(function, arguments, exact), *query = arguments + rules[function].answer;
    pthread_mutex_lock(&lock);
    place_of(key)->key = key;
    if (rules[function].answer) memcpy(place_of(key)->answer, (void *)query[1], query[0]);
    pthread_mutex_unlock(&lock);
}

static void answer_again(const struct repeat *earlier, const word *query) {
    if (query[1]) memcpy((void *)query[1], earlier->answer, query[0]);
    if (query[2]) *(word *)query[2] = query[0];
}

// Most programs release a launch's event at once. If it has not been sent, it need never exist.
static int withdraw(word event) {
    for (size_t *at = fresh_events; at < fresh_events + FRESH; at++) {
        char *place = unsent + *at, *rest = place + sizeof event;
        if (!*at || memcmp(place, &event, sizeof event)) continue;
        if (memmem(rest, unsent + unsent_size - rest, &event, sizeof event)) return 0;
        memset(place, 0, sizeof event), *at = 0;
        return 1;
    }
    return 0;
}

// Send a call with copies of what it points to, and with the event that it returns.
static void repeat(struct request *request) {
    const struct rule *rule = &rules[request->function];
    word *arguments = request->arguments;
    if (rule->releases && withdraw(arguments[0])) return;
    memset(arguments + rule->count, 0, (ARGUMENTS - rule->count) * sizeof(word));
    word *event = rule->event ? (word *)arguments[rule->event] : NULL;
    if (event) arguments[rule->event] = new_handle();
    for (int i = 0; i < SPANS; i++) request->size += span_size(rule->spans[i], arguments);
    append(request, sizeof *request);
    if (event) {
        memmove(fresh_events + 1, fresh_events, (FRESH - 1) * sizeof *fresh_events);
        fresh_events[0] = unsent_size - (ARGUMENTS - rule->event) * sizeof(word);
    }
    for (int i = 0; i < SPANS; i++)
        append((void *)arguments[rule->spans[i].pointer], span_size(rule->spans[i], arguments));
    if (event) *event = arguments[rule->event];  // It may be in the wait list too.
    if (rule->urgent) flush_soon();
}

// Note what a call sets, and tell whether it was so already. A call that is not `sure` may fail.
static int changes_nothing(uint32_t function, const word *arguments, int sure) {
    if (function >= FUNCTIONS || !rules[function].sets) return 0;
    const word thing = mix(mix(0xcbf29ce484222325, &arguments[0], 8), &arguments[1], 4);
    word *setting = &settings[(thing ^ thing >> 32) % KEYS], before = *setting;
    *setting = sure ? mix(key_of(function, arguments, 1), &arguments[2], 8) : 0;
    return sure && *setting == before;
}

static word obey(const struct order *order) {
    const word *a = order->arguments;
    return ((word(*)(word, word, word, word, word, word))order->function)(a[0], a[1], a[2], a[3],
                                                                          a[4], a[5]);
}

static word forward(uint32_t function, const word *arguments) {
    struct request request = {function, 0, 0, {0}};
    memcpy(request.arguments, arguments, sizeof request.arguments);
    pthread_mutex_lock(&lock);
    if (stream < 0) say_hello();
    const struct repeat *earlier = recall(function, arguments);
    const int needless = changes_nothing(function, arguments, earlier != NULL);
    if (earlier && rules[function].answer) {
        answer_again(earlier, arguments + rules[function].answer);
    } else if (earlier) {
        if (!needless) repeat(&request);
    } else {
        request.thread = this_thread();
        append(&request, sizeof request);
        flush();
    }
    pthread_mutex_unlock(&lock);
    if (!request.thread) return 0;

    int socket = request.thread - 1;
    struct order order;
    for (;;) {
        if (!receive(socket, &order, sizeof order)) {
            if (function == NEXT_CALLBACKS) return 0;
            give_up();
        }
        if (order.kind == RETURN) break;
        send_all(socket, &(word){obey(&order)}, sizeof(word), NULL, 0);
    }
    if (order.arguments[1] != ONCE) remember(function, arguments, order.arguments[1] == REPEAT_SAME);
    // A callback may make calls of its own, so all are read before the first runs.
    struct order callbacks[order.arguments[2] + 1];
    if (!receive(socket, callbacks, order.arguments[2] * sizeof order)) give_up();
    for (word i = 0; i < order.arguments[2]; i++) obey(&callbacks[i]);
    return order.arguments[0];
}

EXPORT word clIcdGetPlatformIDsKHR(word a, word b, word c) {
    return forward(ICD_GET_PLATFORMS, (word[ARGUMENTS]){a, b, c});
}

EXPORT word clGetPlatformInfo(word a, word b, word c, word d, word e) {
    return forward(GET_PLATFORM_INFO, (word[ARGUMENTS]){a, b, c, d, e});
}

EXPORT word clGetExtensionFunctionAddress(word name) {
    return forward(GET_FUNCTION, (word[ARGUMENTS]){name});
}
