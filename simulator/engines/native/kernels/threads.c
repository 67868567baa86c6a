#include "threads.h"

#include "system.h"

#include <stdatomic.h>

/* A helper stays awake from one layer to the next, and soon leaves its core to whatever else the program does. */
enum { AWAKE_NANOSECONDS = 100000, SPINS = 64 };

typedef struct {
    _Alignas(128) atomic_bool is_offered; /* its part, which whoever clears this must run */
    atomic_bool is_asleep;
    Monitor monitor;
    ThreadStart start;
} Helper;

static struct {
    atomic_bool is_taken; /* whoever sets it owns the next three */
    int hired;
    Task *task;
    void *context;
    _Alignas(128) atomic_int unfinished;
    Helper helpers[MOST_THREADS]; /* by part */
} pool;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_if_offered(int part) {
    if (atomic_exchange(&pool.helpers[part].is_offered, false)) {
        pool.task(pool.context, part);
        atomic_fetch_sub(&pool.unfinished, 1);
    }
}

static void await_offer(Helper *helper) {
    const int64_t start = monotonic_nanoseconds();
    while (monotonic_nanoseconds() - start < AWAKE_NANOSECONDS) {
        for (int spin = 0; spin < SPINS; spin++, relax()) {
            if (atomic_load(&helper->is_offered))
                return;
        }
    }
    monitor_lock(&helper->monitor);
    atomic_store(&helper->is_asleep, true);
    if (!atomic_load(&helper->is_offered))
        monitor_wait(&helper->monitor);
    atomic_store(&helper->is_asleep, false);
    monitor_unlock(&helper->monitor);
}

static void serve(void *argument) {
    for (Helper *helper = argument;;) {
        await_offer(helper);
        run_if_offered((int)(helper - pool.helpers));
    }
}

static void offer(Helper *helper) {
    atomic_store(&helper->is_offered, true);
    if (atomic_exchange(&helper->is_asleep, false)) {
        monitor_lock(&helper->monitor);
        monitor_signal(&helper->monitor);
        monitor_unlock(&helper->monitor);
    }
}

/* If the system grants no more threads, the caller does their parts. */
static void hire(int count) {
    for (; pool.hired < count; pool.hired++) {
        Helper *helper = &pool.helpers[pool.hired + 1];
        monitor_init(&helper->monitor);
        helper->start = (ThreadStart){serve, helper};
        if (!start_thread(&helper->start))
            break;
    }
}

/* A forked process has none of the threads. */
static void forget_helpers(void) {
    pool.hired = 0;
    for (int part = 0; part < MOST_THREADS; part++)
        pool.helpers[part].is_offered = pool.helpers[part].is_asleep = false;
    pool.is_taken = false;
}

__attribute__((constructor)) static void watch_for_forks(void) { call_after_fork(forget_helpers); }

void spread(Task *task, void (*idle)(void *), void *context, int parts) {
    if (parts == 1 || atomic_exchange(&pool.is_taken, true)) {
        for (int part = 0; part < parts; part++)
            task(context, part);
        return;
    }
    if (pool.hired < parts - 1)
        hire(parts - 1);
    pool.task = task, pool.context = context;
    atomic_store(&pool.unfinished, parts - 1);
    for (int part = 1; part < parts; part++)
        offer(&pool.helpers[part]);
    task(context, 0);
    for (int part = 1; part < parts; part++)
        run_if_offered(part);
    for (unsigned spin = 1; atomic_load(&pool.unfinished); spin++, relax()) {
        if (spin % (4 * SPINS) == 0) {
            yield_thread();
            idle(context);
        }
    }
    atomic_store(&pool.is_taken, false);
}
