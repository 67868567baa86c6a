/* Running a program on a batch. */
#pragma once

#include "step.h"

#include <stdatomic.h>

typedef enum { RUNNING, BAD_INPUT, INTERRUPTED } Status;

typedef struct Job {
    const Path *path;
    const Step *steps;
    size_t step_count;
    const uint8_t *constants;
    uint8_t *arenas;
    size_t arena_size;
    size_t group; /* inputs that an arena holds */
    const Port *ports;
    size_t batch;
    int threads;
    int arena_count;                      /* with one, the threads share each layer; with more, the batch */
    bool (*is_interrupted)(void *caller); /* is asked some tens of times a second, on the calling thread */
    void *caller;

    uintptr_t calling_thread;
    size_t unwatched; /* cycles since that was asked */
    atomic_size_t next_input;
    _Atomic Status status;
} Job;

/* Leaves the status at RUNNING if all went well. */
void run_job(Job *job);
