#ifdef _WIN32

#include "system.h"
#include "threads.h"

void monitor_init(Monitor *monitor) {
    InitializeSRWLock(&monitor->lock);
    InitializeConditionVariable(&monitor->wake);
}

void monitor_lock(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
void monitor_unlock(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
void monitor_wait(Monitor *monitor) { SleepConditionVariableSRW(&monitor->wake, &monitor->lock, INFINITE, 0); }
void monitor_signal(Monitor *monitor) { WakeConditionVariable(&monitor->wake); }

static DWORD WINAPI run_thread(void *argument) {
    const ThreadStart *start = argument;
    start->function(start->argument);
    return 0;
}

bool start_thread(ThreadStart *start) {
    const HANDLE thread = CreateThread(NULL, 0, run_thread, start, 0, NULL);
    if (thread)
        CloseHandle(thread);
    return thread != NULL;
}

uintptr_t current_thread(void) { return GetCurrentThreadId(); }

void yield_thread(void) { SwitchToThread(); }

int64_t monotonic_nanoseconds(void) {
    LARGE_INTEGER ticks, ticks_per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&ticks_per_second);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)ticks_per_second.QuadPart);
}

void call_after_fork(void (*function)(void)) { (void)function; }

#endif
