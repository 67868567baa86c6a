/* One pool of threads for the process. */
#pragma once

#include <stdint.h>

enum { MOST_THREADS = 64 };

typedef void Task(void *context, int part);

/* Runs each part once, and returns when all are done. The caller runs part 0, and any that no helper has begun: all of
 * them, while another caller has the pool. It calls `idle` now and then as it waits. */
void spread(Task *task, void (*idle)(void *context), void *context, int parts);

/* A number that no other running thread has. */
uintptr_t current_thread(void);
