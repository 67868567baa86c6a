#include "job.h"

#include "threads.h"

/* In cycles. For less than the first, moving a layer's data between the cores costs more than sharing it saves. */
enum { WORTH_A_THREAD = 12000, SLICE = 1 << 24, BETWEEN_WATCHES = 1 << 26, WAIT = 1 << 15 };

/* A step for one group of inputs. */
typedef struct {
    Job *job;
    Work work;
    size_t items, cycles;
    int parts;
} Layer;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void watch(Job *job, size_t cycles) {
    if (current_thread() != job->calling_thread || (job->unwatched += cycles) < BETWEEN_WATCHES)
        return;
    job->unwatched = 0;
    if (job->status != INTERRUPTED && job->is_interrupted(job->caller))
        job->status = INTERRUPTED;
}

static void watch_job(void *job) { watch(job, WAIT); }
static void watch_layer(void *layer) { watch(((Layer *)layer)->job, WAIT); }

/* In slices, so that even the largest layer can be interrupted. */
static void run_part(void *context, int part) {
    const Layer *layer = context;
    Job *job = layer->job;
    const size_t slices = layer->cycles / layer->parts / SLICE + 1, pieces = slices * layer->parts;
    for (size_t piece = part * slices; piece < (part + 1) * slices && job->status == RUNNING; piece++) {
        const size_t first = (uint64_t)layer->items * piece / pieces;
        const size_t last = (uint64_t)layer->items * (piece + 1) / pieces;
        if (!job->path->kernels[layer->work.step->kernel](&layer->work, first, last))
            atomic_compare_exchange_strong(&job->status, &(Status){RUNNING}, BAD_INPUT);
        watch(job, layer->cycles / pieces);
    }
}

static Work resolved(const Job *job, const Step *step, uint8_t *arena, size_t first_input) {
    const uint8_t *constants = job->constants;
    Work work = {
        .step = step,
        .constants = constants,
        .source = arena + step->source,
        .other = arena + step->other,
        .target = arena + step->target,
        .source_items = (const uint32_t *)(constants + step->source_items),
        .other_items = (const uint32_t *)(constants + step->other_items),
        .target_items = (const uint32_t *)(constants + step->target_items),
        .taps = (const uint32_t *)(constants + step->taps),
        .table = constants + step->table,
        .scales = constants + step->scales,
    };
    if (step->port >= 0) {
        work.port = job->ports[step->port];
        work.port.data = (char *)work.port.data + first_input * step->items * work.port.item_size;
    }
    return work;
}

/* Takes groups of inputs through every step, until none is left. */
static void run_groups(void *context, int arena) {
    Job *job = context;
    const size_t group = least(job->group, (job->batch + job->arena_count - 1) / job->arena_count);
    const int threads = job->arena_count == 1 ? job->threads : 1;
    for (size_t input; job->status == RUNNING && (input = atomic_fetch_add(&job->next_input, group)) < job->batch;) {
        const size_t inputs = least(group, job->batch - input);
        for (const Step *step = job->steps; step < job->steps + job->step_count; step++) {
            Layer layer = {job, resolved(job, step, job->arenas + arena * job->arena_size, input), inputs * step->items,
                           inputs * step->cycles, 1};
            if (layer.cycles >= WORTH_A_THREAD)
                layer.parts = (int)least(least(threads, layer.items), layer.cycles / (WORTH_A_THREAD / 2));
            spread(run_part, watch_layer, &layer, layer.parts);
        }
    }
}

void run_job(Job *job) {
    job->calling_thread = current_thread();
    spread(run_groups, watch_job, job, job->arena_count);
}
