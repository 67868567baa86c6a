#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* A helper stays awake from one layer to the next, and soon leaves its core to whatever else the program does. */
enum { AWAKE_NANOSECONDS = 100000, SPINS = 64 };

typedef struct {
    _Alignas(128) atomic_bool is_offered; /* its part, which whoever clears this must run */
    atomic_bool is_asleep;
    pthread_mutex_t lock;
    pthread_cond_t wake;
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

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void run_if_offered(int part) {
    if (atomic_exchange(&pool.helpers[part].is_offered, false)) {
        pool.task(pool.context, part);
        atomic_fetch_sub(&pool.unfinished, 1);
    }
}

static void await_offer(Helper *helper) {
    for (const long long start = nanoseconds(); nanoseconds() - start < AWAKE_NANOSECONDS;) {
        for (int spin = 0; spin < SPINS; spin++, relax()) {
            if (atomic_load(&helper->is_offered))
                return;
        }
    }
    pthread_mutex_lock(&helper->lock);
    atomic_store(&helper->is_asleep, true);
    if (!atomic_load(&helper->is_offered))
        pthread_cond_wait(&helper->wake, &helper->lock);
    atomic_store(&helper->is_asleep, false);
    pthread_mutex_unlock(&helper->lock);
}

static void *serve(void *argument) {
    for (Helper *helper = argument;;) {
        await_offer(helper);
        run_if_offered((int)(helper - pool.helpers));
    }
    return NULL;
}

static void offer(Helper *helper) {
    atomic_store(&helper->is_offered, true);
    if (atomic_exchange(&helper->is_asleep, false)) {
        pthread_mutex_lock(&helper->lock);
        pthread_cond_signal(&helper->wake);
        pthread_mutex_unlock(&helper->lock);
    }
}

/* If the system grants no more threads, the caller does their parts. */
static void hire(int count) {
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before); /* helpers inherit this, and leave signals to Python's threads */
    for (pthread_t thread; pool.hired < count; pool.hired++) {
        Helper *helper = &pool.helpers[pool.hired + 1];
        pthread_mutex_init(&helper->lock, NULL);
        pthread_cond_init(&helper->wake, NULL);
        if (pthread_create(&thread, NULL, serve, helper))
            break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A forked process has none of the threads. */
static void forget_helpers(void) {
    pool.hired = 0;
    for (int part = 0; part < MOST_THREADS; part++)
        pool.helpers[part].is_offered = pool.helpers[part].is_asleep = false;
    pool.is_taken = false;
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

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
        if (spin % (4 * SPINS) == 0)
            sched_yield(), idle(context);
    }
    atomic_store(&pool.is_taken, false);
}
