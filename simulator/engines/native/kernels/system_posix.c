#ifndef _WIN32

#include "system.h"
#include "threads.h"

#include <sched.h>
#include <signal.h>
#include <time.h>

void monitor_init(Monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->wake, NULL);
}

void monitor_lock(Monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
void monitor_unlock(Monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
void monitor_wait(Monitor *monitor) { pthread_cond_wait(&monitor->wake, &monitor->lock); }
void monitor_signal(Monitor *monitor) { pthread_cond_signal(&monitor->wake); }

static void *run_thread(void *argument) {
    const ThreadStart *start = argument;
    start->function(start->argument);
    return NULL;
}

bool start_thread(ThreadStart *start) {
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before); /* the new thread inherits this mask */
    pthread_t thread;
    const bool has_started = pthread_create(&thread, NULL, run_thread, start) == 0;
    if (has_started)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

uintptr_t current_thread(void) { return (uintptr_t)pthread_self(); }

void yield_thread(void) { sched_yield(); }

int64_t monotonic_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void call_after_fork(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

#endif
