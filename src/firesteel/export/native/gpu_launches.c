/* Send queued launches to the GPU. A queue that has been seen before is replayed as a graph. */
#include "gpu.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10 };

typedef struct {
    const word *entry;
    CUgraphNode node;
    int parents[MAX_STREAMS], parent_count, children;
} launch;

struct replay {
    replay *next;
    CUgraph graph;
    CUgraphExec ready;
    word words, *queue, *addresses; /* These are what its tokens stand for, or all -1. */
    int count;
    launch launches[];
};

typedef fs_status use(worker *, replay *, int, const variant *, const CUDA_KERNEL_NODE_PARAMS *);

static int argument_count(const word *entry) { return (uint32_t)entry[ENTRY_HANDLE]; }

static const word *next_entry(const word *entry) {
    return entry + ENTRY_ARGUMENTS + argument_count(entry);
}

static const gpu_kernel *kernel_of(const worker *own, const word *entry) {
    return own->engine->program->gpu->kernels + (entry[ENTRY_HANDLE] >> 32);
}

static const turn *turn_of(const worker *own, const word *entry) {
    return own->engine->program->gpu->turns + entry[ENTRY_SITE];
}

static fs_status load(const fs_engine *engine, int number) {
    const gpu_program *program = engine->program->gpu;
    const variant *form = program->variants + number;
    CUmodule *module = &engine->gpu->loaded[number].module;
    CUfunction function;
    int fits = program->capability / 10 == engine->gpu->capability / 10;
    if (!*module) CALL(cuModuleLoadData(module, fits ? form->cubin : form->ptx));
    CALL(cuModuleGetFunction(&function, *module, form->name));
    if (form->shared_bytes > DEFAULT_SHARED_BYTES)
        CALL(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                form->shared_bytes));
    __atomic_store_n(&engine->gpu->loaded[number].function, function, __ATOMIC_RELEASE);
    return FS_OK;
}

static fs_status find_function(const fs_engine *engine, int number, CUfunction *found) {
    static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
    CUfunction *slot = &engine->gpu->loaded[number].function;
    if ((*found = __atomic_load_n(slot, __ATOMIC_ACQUIRE))) return FS_OK;
    pthread_mutex_lock(&loading);
    fs_status status = *slot ? FS_OK : load(engine, number);
    *found = *slot;
    pthread_mutex_unlock(&loading);
    return status;
}

static fs_status encode(const tensor_map *map, const word *arguments, CUtensorMap *result) {
    const int *at = map->arguments, size = map->element_bytes;
    const uint64_t sizes[] = {arguments[at[3]], arguments[at[2]]}, stride = size * arguments[at[4]];
    const uint32_t box[] = {map->box[1], map->box[0]}, steps[] = {1, 1};
    const int types[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8, [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                         [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32};
    return CHECKED(cuTensorMapEncodeTiled(
        result, types[size], 2,
        (void *)(arguments[at[0]] + size * arguments[at[1]]), sizes, &stride, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

/* Lay out an entry's parameters as Triton's launcher does, and hand them to `action`. A 32-bit one
 * is a word's low half. */
static fs_status call(worker *own, const word *entry, use *action, replay *graph, int n) {
    const gpu_kernel *kernel = kernel_of(own, entry);
    word arguments[argument_count(entry)];
    memcpy(arguments, entry + ENTRY_ARGUMENTS, sizeof arguments);
    for (int at = 1; at <= kernel->buffers; at++) arguments[at] = resolve(own, arguments[at]);
    int number = kernel->first_variant + arguments[0], used = 0;
    const variant *form = own->engine->program->gpu->variants + number;
    _Alignas(128) CUtensorMap maps[form->map_count + 1]; /* CUDA 13 asks for that much. */
    word one = 1, zero = 0, *scratch = &own->scratch[turn_of(own, entry)->stream].address;
    void *parameters[5 * form->map_count + form->parameter_count + 2];
    for (int m = 0; m < form->map_count; m++) {
        TRY(encode(form->maps + m, arguments, parameters[used++] = maps + m));
        for (int k = 2; k < 5; k++) parameters[used++] = arguments + form->maps[m].arguments[k];
        parameters[used++] = &one;
    }
    for (const int *at = form->parameters; at < form->parameters + form->parameter_count; at++)
        parameters[used++] = *at == SCRATCH ? scratch : arguments + *at;
    parameters[used] = parameters[used + 1] = &zero;
    CUDA_KERNEL_NODE_PARAMS settings = {
        .gridDimX = entry[ENTRY_TASKS], .gridDimY = 1, .gridDimZ = 1, .blockDimX = form->threads,
        .blockDimY = 1, .blockDimZ = 1, .sharedMemBytes = form->shared_bytes,
        .kernelParams = parameters};
    TRY(find_function(own->engine, number, &settings.func));
    return action(own, graph, n, form, &settings);
}

static fs_status launch_now(worker *own, replay *graph, int n, const variant *form,
                            const CUDA_KERNEL_NODE_PARAMS *given) {
    (void)graph, (void)n;
    return CHECKED(cuLaunchKernel(given->func, given->gridDimX, 1, 1, form->threads, 1, 1,
                                  form->shared_bytes, own->stream, given->kernelParams, NULL));
}

static fs_status add_node(worker *own, replay *graph, int n, const variant *form,
                          const CUDA_KERNEL_NODE_PARAMS *given) {
    static const CUgraphEdgeData early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                          .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    launch *all = graph->launches, *each = all + n;
    CUgraphNode after[MAX_STREAMS];
    (void)own;
    for (int k = 0; k < each->parent_count; k++) after[k] = all[each->parents[k]].node;
    /* A fork or a join crosses streams, so only a link within a chain starts early. */
    int is_link = each->parent_count == 1 && all[each->parents[0]].children == 1;
    int is_early = is_link && form->starts_early;
    int count = is_early ? 0 : each->parent_count;
    CALL(cuGraphAddKernelNode_v2(&each->node, graph->graph, count ? after : NULL, count, given));
    if (is_early) CALL(cuGraphAddDependencies_v2(graph->graph, after, &each->node, &early, 1));
    return FS_OK;
}

static fs_status change_node(worker *own, replay *graph, int n, const variant *form,
                             const CUDA_KERNEL_NODE_PARAMS *given) {
    (void)own, (void)form;
    return CHECKED(cuGraphExecKernelNodeSetParams_v2(graph->ready, graph->launches[n].node, given));
}

/* The build knows what follows what only for sites that come in a row. After a jump, all that
 * follow wait for all before, whose ends are one on each stream at most. */
static void find_parents(const worker *own, launch *all, int count) {
    int start = 0, before[MAX_STREAMS], before_count = 0;
    for (int n = 0; n < count; n++) {
        launch *each = all + n;
        const turn *place = turn_of(own, each->entry);
        if (n && (place->count < 0 || each->entry[ENTRY_SITE] != each[-1].entry[ENTRY_SITE] + 1))
            for (before_count = 0; start < n; start++)
                if (!all[start].children) before[before_count++] = start;
        for (int k = 0; k < place->count; k++)
            if (n - place->follows[k] >= start)
                each->parents[each->parent_count++] = n - place->follows[k];
        if (!each->parent_count)
            memcpy(each->parents, before, (each->parent_count = before_count) * sizeof(int));
        for (int k = 0; k < each->parent_count; k++) all[each->parents[k]].children++;
    }
}

SHARED void fs_internal_drop_replays(replay **first) {
    for (replay *each; (each = *first); free(each)) {
        *first = each->next;
        if (each->ready) cuda.cuGraphExecDestroy(each->ready);
        if (each->graph) cuda.cuGraphDestroy(each->graph);
    }
}

static fs_status fill(worker *own, replay *graph) {
    const word *entry = graph->queue;
    for (int n = 0; n < graph->count; entry = next_entry(entry)) graph->launches[n++].entry = entry;
    find_parents(own, graph->launches, graph->count);
    CALL(cuGraphCreate(&graph->graph, 0));
    for (int n = 0; n < graph->count; n++)
        TRY(call(own, graph->launches[n].entry, add_node, graph, n));
    return CHECKED(cuGraphInstantiateWithFlags(&graph->ready, graph->graph, 0));
}

/* Make it the first of the replays. */
static fs_status build(worker *own, const word *queue, word words, int count) {
    size_t copied = (words + own->tensor_count) * sizeof(word);
    replay *graph = calloc(1, sizeof *graph + count * sizeof(launch) + copied);
    if (!graph) return NO_MEMORY();
    graph->queue = memcpy(graph->launches + count, queue, words * sizeof(word));
    graph->addresses = memcpy(graph->queue + words, own->addresses, copied - words * sizeof(word));
    graph->words = words, graph->count = count;
    fs_status status = fill(own, graph);
    if (status) return fs_internal_drop_replays(&graph), status;
    graph->next = own->replays;
    replay **link = &own->replays;
    *link = graph;
    for (int kept = 0; *link && kept < MOST_GRAPHS; kept++) link = &(*link)->next;
    fs_internal_drop_replays(link);
    return FS_OK;
}

static int has_moved(const worker *own, const replay *graph, const word *entry) {
    for (int at = 1; at <= kernel_of(own, entry)->buffers; at++) {
        word given = entry[ENTRY_ARGUMENTS + at];
        if (given < 0 && resolve(own, given) != graph->addresses[token(given)]) return 1;
    }
    return 0;
}

/* Only the launches whose inputs or outputs have moved have to change. */
static fs_status update(worker *own, replay *graph) {
    size_t bytes = own->tensor_count * sizeof(word);
    if (!memcmp(graph->addresses, own->addresses, bytes)) return FS_OK;
    for (int n = 0; n < graph->count; n++) {
        const word *entry = graph->launches[n].entry;
        fs_status status = FS_OK;
        if (has_moved(own, graph, entry)) status = call(own, entry, change_node, graph, n);
        if (status) return memset(graph->addresses, -1, bytes), status;
    }
    memcpy(graph->addresses, own->addresses, bytes);
    return FS_OK;
}

static fs_status make_scratch(worker *own, const word *entry) {
    memory *scratch = own->scratch + turn_of(own, entry)->stream;
    word bytes = entry[ENTRY_SCRATCH_BYTES];
    if (!bytes || 4 * COUNTERS + bytes <= scratch->bytes) return FS_OK;
    CALL(cuStreamSynchronize(own->stream));
    fs_internal_drop_replays(&own->replays);
    TRY(fs_internal_reserve(scratch, 4 * COUNTERS + 2 * bytes, 0));
    return CHECKED(cuMemsetD8Async(scratch->address, 0, 4 * COUNTERS, own->stream));
}

/* Whether a queue has come often enough for a graph. Then its count starts again. */
static int is_due(worker *own, const word *queue, word words, uint32_t sightings) {
    uint64_t hash = words;
    for (word n = 0; n < words; n++) hash = (hash ^ hash >> 32 ^ queue[n]) * 0x9E3779B97F4A7C15u;
    __auto_type slot = own->seen + (hash >> 32) % MOST_SEEN;
    slot->count = slot->hash == (uint32_t)hash ? slot->count + 1 : 1;
    slot->hash = hash;
    if (slot->count < sightings) return 0;
    slot->count = 0;
    return 1;
}

SHARED fs_status fs_internal_send(worker *own, const word *queue, word words) {
    replay **link = &own->replays, *found;
    int kept = 0;
    for (; (found = *link); link = &found->next, kept++)
        if (found->words == words && !memcmp(found->queue, queue, words * sizeof(word))) break;
    if (found) {
        *link = found->next;
        found->next = own->replays;
        TRY(update(own, own->replays = found));
    } else {
        int count = 0, sightings = kept < MOST_GRAPHS ? 2 : SIGHTINGS_TO_REPLACE;
        for (const word *entry = queue; entry < queue + words; entry = next_entry(entry), count++)
            TRY(make_scratch(own, entry));
        if (count == 1 || !is_due(own, queue, words, sightings)) {
            for (const word *entry = queue; entry < queue + words; entry = next_entry(entry))
                TRY(call(own, entry, launch_now, NULL, 0));
            return FS_OK;
        }
        TRY(build(own, queue, words, count));
    }
    return CHECKED(cuGraphLaunch(own->replays->ready, own->stream));
}
