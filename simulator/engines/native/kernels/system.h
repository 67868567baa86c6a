/* What the pool of threads needs of the operating system, for Windows and for POSIX. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;
#else
#include <pthread.h>
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
#endif

/* A lock, and a condition that one thread can wait for while it holds that. */
typedef struct {
    Lock lock;
    Condition wake;
} Monitor;

void monitor_init(Monitor *monitor);
void monitor_lock(Monitor *monitor);
void monitor_unlock(Monitor *monitor);
void monitor_wait(Monitor *monitor); /* may also return without a signal */
void monitor_signal(Monitor *monitor);

/* What a new thread runs. It must last as long as the thread. */
typedef struct {
    void (*function)(void *argument);
    void *argument;
} ThreadStart;

/* Starts a detached thread, which leaves signals to Python's threads. False if the system grants none. */
bool start_thread(ThreadStart *start);

void yield_thread(void);
int64_t monotonic_nanoseconds(void);

/* Has the function called in the child of each fork, on the systems that have forks. */
void call_after_fork(void (*function)(void));
