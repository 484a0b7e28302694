/* A run on a GPU: its tensors, and the requests of its plan. */
#include "gpu.h"

/* One piece of an input crosses the bus while the next is copied into pinned memory. */
enum { PIECE = 1 << 20 };

/* All work is in the primary context, which other libraries use too. */
#define IN_CONTEXT(engine, work)                                                   \
    ({                                                                             \
        fs_status status_ = CHECKED(cuCtxPushCurrent_v2((engine)->gpu->context));  \
        if (!status_) status_ = (work), cuda.cuCtxPopCurrent_v2(&(CUcontext){0});  \
        status_;                                                                   \
    })

static fs_status copy(const worker *own, word destination, word source, word bytes) {
    return bytes ? CHECKED(cuMemcpyAsync(destination, source, bytes, own->stream)) : FS_OK;
}

/* After a wait: whether a kernel failed. Its record says how. */
static fs_status verdict(const worker *own) {
    return *(volatile word *)own->record.address ? FS_DATA_ERROR : FS_OK;
}

static fs_status wait_for(const worker *own) {
    CALL(cuStreamSynchronize(own->stream));
    return verdict(own);
}

static fs_status allocate(worker *own, memory *block, word bytes, word keep) {
    if (!own->is_deferred) TRY(wait_for(own)); /* A direct plan has yet to use the block. */
    if (!keep || !block->address) return fs_internal_reserve(block, bytes, 0);
    /* A block that keeps its contents grows with every trip of a loop. */
    memory grown = {0, 0};
    TRY(fs_internal_reserve(&grown, bytes > 2 * block->bytes ? bytes : 2 * block->bytes, 0));
    memory old = *block;
    *block = grown;
    fs_status status = copy(own, grown.address, old.address, keep < old.bytes ? keep : old.bytes);
    if (!status) status = wait_for(own);
    fs_internal_free(&old, 0);
    return status;
}

static fs_status read_back(worker *own, word destination, word source, word bytes) {
    word landing = bytes <= 8 ? own->record.address + 8 * FAILURE_WORDS : destination;
    TRY(copy(own, landing, resolve(own, source), bytes));
    TRY(wait_for(own));
    memmove((void *)destination, (void *)landing, bytes);
    return FS_OK;
}

static fs_status finish_run(worker *own) {
    for (int n = fs_input_count(own->engine); n < own->tensor_count; n++) {
        const placed *each = own->tensors + n;
        word destination = each->is_pageable ? own->pinned.address + each->offset : each->given;
        if (each->offset >= 0) TRY(copy(own, destination, own->addresses[n], each->bytes));
    }
    return own->is_deferred ? CHECKED(cuEventRecord(own->finished, own->stream)) : wait_for(own);
}

/* The CPU reads a weight from the host's copy of it. For any other address this is 0. */
static word weight_on_host(const worker *own, word address) {
    const program *program = own->engine->program;
    for (int n = 0; n < program->weight_count; n++)
        if (own->weights->on_gpu[n] == address && program->gpu->weight_bytes[n])
            return (word)own->weights->addresses[n];
    return 0;
}

/* A kernel that the GPU lacks runs on the pool, on pinned copies of its buffers. */
static fs_status launch_on_cpu(worker *own, word *state, word site, word number, word *arguments) {
    const fs_engine *engine = own->engine;
    const gpu_kernel *kernel = engine->program->gpu->kernels + number;
    memory *buffers = (memory *)(arguments + kernel->slot_count);
    word places[kernel->buffers], end = 0, *needs = (word *)(buffers + kernel->buffers);
    TRY(wait_for(own)); /* The pinned copies may still be on their way from the last such kernel. */
    for (int n = 0; n < kernel->buffers; n++) {
        buffers[n].address = resolve(own, buffers[n].address);
        places[n] = weight_on_host(own, buffers[n].address);
        end += places[n] ? 0 : aligned(buffers[n].bytes);
    }
    TRY(fs_internal_reserve(&own->for_cpu, end, 1));
    for (int n = end = 0; n < kernel->buffers; n++) {
        if (places[n]) continue;
        places[n] = own->for_cpu.address + end;
        end += aligned(buffers[n].bytes);
        if (n >= kernel->written || !kernel->fills)
            TRY(copy(own, places[n], buffers[n].address, buffers[n].bytes));
    }
    TRY(wait_for(own));
    for (int n = 0; n < kernel->slot_count; n++)
        if (kernel->slots[n] >= 0) arguments[n] = places[kernel->slots[n]];
    word (*launch)(word *, word, function *, word *, word, word, word);
    *(void **)&launch = engine->pool->owner->code->table[TABLE_LAUNCH];
    state[RUN_DEVICE] = (word)engine->pool->memory;
    word status = launch(state, site, engine->program->code->kernels[number], arguments, needs[0],
                         needs[1], needs[2]);
    state[RUN_DEVICE] = (word)own;
    if (status == FS_OUT_OF_MEMORY_ERROR) return NO_MEMORY(); /* The next request finds others. */
    for (int n = 0; n < kernel->written; n++)
        TRY(copy(own, buffers[n].address, places[n], buffers[n].bytes));
    return FS_OK;
}

static fs_status carry_out(worker *own, word *state) {
    word used = own->queue[QUEUE_USED], *given = own->queue + QUEUE_OPERANDS;
    own->queue[QUEUE_USED] = 0;
    if (__atomic_load_n(state + RUN_CANCEL, __ATOMIC_SEQ_CST)) return FS_CANCELLED_ERROR;
    if (used) TRY(fs_internal_send(own, own->queue + QUEUE_ENTRIES, used));
    switch (own->queue[QUEUE_REQUEST]) {
    case REQUEST_ALLOCATE:
        return allocate(own, (memory *)state[RUN_BLOCKS] + given[0], given[1], given[2]);
    case REQUEST_COPY: return read_back(own, given[0], given[1], given[2]);
    case REQUEST_SYNCHRONIZE: return finish_run(own);
    case REQUEST_LAUNCH_ON_CPU:
        return launch_on_cpu(own, state, given[0], given[1], (word *)given[2]);
    default: return FS_OK;
    }
}

static word serve(word *state) {
    worker *own = (worker *)state[RUN_DEVICE];
    return own->status = carry_out(own, state);
}

/* Of a tensor that starts in pinned memory. */
static int is_all_pinned(const placed *each) {
    word start = 0, bytes = 0;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    return !cuda.cuPointerGetAttributes(2, asked, (void *[]){&start, &bytes}, each->given) &&
           start <= each->given && each->given + each->bytes <= start + bytes;
}

/* Find where each tensor is, and make room for those that kernels cannot use in place. */
static fs_status place(worker *own, word *descriptor, int *has_host_tensors) {
    word end = 0, twinned = 0;
    for (int n = 0; n < own->tensor_count; n++) {
        const fs_spec *spec = own->engine->model->specs + n;
        placed *each = own->tensors + n;
        *each = (placed){descriptor, descriptor[0], dense_bytes(spec, descriptor + 1), -1, 0};
        descriptor += 1 + spec->rank;
        own->addresses[n] = 0;
        if (each->bytes < 0) continue; /* Data decides its size, so it is in one of the blocks. */
        int type = 0, index = -1;
        CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
        if (each->bytes)
            CALL(cuPointerGetAttributes(2, asked, (void *[]){&type, &index}, each->given));
        int is_on_host = each->bytes && type != CU_MEMORYTYPE_DEVICE;
        *has_host_tensors |= is_on_host;
        each->is_pageable = is_on_host && !(type == CU_MEMORYTYPE_HOST && is_all_pinned(each));
        own->addresses[n] = each->given;
        if (is_on_host || index != own->engine->gpu->index || each->given % VECTOR_BYTES) {
            each->offset = end;
            end += aligned(each->bytes ? each->bytes : 1);
        }
        if (each->is_pageable) twinned = end;
    }
    if (end) TRY(fs_internal_reserve(&own->staged, end, 0));
    return twinned ? fs_internal_reserve(&own->pinned, twinned, 1) : FS_OK;
}

static fs_status upload(worker *own, int n) {
    const placed *each = own->tensors + n;
    if (!each->is_pageable) return copy(own, own->addresses[n], each->given, each->bytes);
    for (word at = 0; at < each->bytes; at += PIECE) {
        word bytes = each->bytes - at < PIECE ? each->bytes - at : PIECE;
        char *pinned = (char *)own->pinned.address + each->offset + at;
        memcpy(pinned, (char *)each->given + at, bytes);
        TRY(copy(own, own->addresses[n] + at, (word)pinned, bytes));
    }
    return FS_OK;
}

static fs_status check_stream(const worker *own) {
    CUcontext context;
    CUstreamCaptureStatus capture;
    CALL(cuStreamGetCtx(own->stream, &context));
    if (context != own->engine->gpu->context)
        return fs_internal_fail(FS_OPTION_ERROR, "the stream is not in the primary context of %s",
                                own->engine->device);
    CALL(cuStreamIsCapturing(own->stream, &capture));
    if (!capture) return FS_OK;
    return fs_internal_fail(FS_OPTION_ERROR, "the stream is being captured into a graph. An engine "
                                             "makes graphs of its own: run it outside the capture");
}

static fs_status stage(worker *own, word *state, int may_defer) {
    const program *program = own->engine->program;
    int has_host_tensors = 0, inputs = fs_input_count(own->engine);
    TRY(place(own, (word *)state[RUN_TENSORS], &has_host_tensors));
    own->is_deferred = may_defer && program->gpu->is_direct && !has_host_tensors;
    for (int n = 0; n < own->tensor_count; n++) {
        const placed *each = own->tensors + n;
        if (each->offset >= 0) own->addresses[n] = own->staged.address + each->offset;
        if (each->offset >= 0 && n < inputs) TRY(upload(own, n));
        each->descriptor[0] = token(n);
    }
    for (int n = inputs; n < own->tensor_count; n++) { /* The plan compares their addresses. */
        int updated = program->updated[n - inputs];
        if (updated >= 0 && own->addresses[updated] == own->addresses[n])
            own->tensors[n].descriptor[0] = token(updated);
    }
    return FS_OK;
}

/* Leave in the state what `explain` needs: a kernel's record, or -1 if there is a message. */
static fs_status report(worker *own, word *state, fs_status status) {
    word *record = (word *)own->record.address;
    if (status == FS_DATA_ERROR)
        memcpy(state + RUN_FAILURE, record, FAILURE_WORDS * sizeof(word));
    else if (status)
        state[RUN_FAILURE] = -1;
    record[0] = 0;
    return status;
}

static fs_status execute(worker *own, word *state, request *asked) {
    own->stream = asked->is_queued ? asked->stream : CU_STREAM_PER_THREAD;
    if (asked->is_queued) TRY(report(own, state, check_stream(own)));
    fs_status status = own->status = stage(own, state, asked->is_queued);
    if (!status) status = own->engine->program->code->run(state, 0);
    if (status) { /* Leave nothing behind, as the caller may free its tensors next. */
        own->queue[QUEUE_USED] = 0;
        cuda.cuStreamSynchronize(own->stream);
        report(own, state, own->status);
        return own->status ? own->status : status;
    }
    for (int n = 0; n < own->tensor_count; n++) {
        const placed *each = own->tensors + n;
        if (each->bytes >= 0) each->descriptor[0] = each->given;
        if (each->is_pageable && n >= fs_input_count(own->engine))
            memcpy((void *)each->given, (char *)own->pinned.address + each->offset, each->bytes);
    }
    asked->is_deferred = own->is_deferred;
    return FS_OK;
}

static fs_status run(context *run, request *asked) {
    worker *own = run->worker;
    own->weights = asked->weights;
    run->state[RUN_WEIGHTS] = (word)own->weights->on_gpu;
    fs_status status = IN_CONTEXT(own->engine, execute(own, run->state, asked));
    if (status && !run->state[RUN_FAILURE]) run->state[RUN_FAILURE] = -1;
    return status;
}

static fs_status copy_and_wait(worker *own, void *destination, const void *source, size_t bytes) {
    TRY(copy(own, (word)destination, (word)source, bytes));
    return CHECKED(cuStreamSynchronize(own->stream));
}

static fs_status deliver(context *run, void *destination, const void *source, size_t bytes) {
    return IN_CONTEXT(run->worker->engine, copy_and_wait(run->worker, destination, source, bytes));
}

static int is_finished(context *run) {
    worker *own = run->worker;
    CUresult result = 0;
    (void)IN_CONTEXT(own->engine, (result = cuda.cuEventQuery(own->finished), FS_OK));
    return result != CUDA_ERROR_NOT_READY;
}

static fs_status finish(context *run) {
    worker *own = run->worker;
    fs_status status = IN_CONTEXT(own->engine, CHECKED(cuEventSynchronize(own->finished)));
    return report(own, run->state, status ? status : verdict(own));
}

static fs_status equip(worker *own, word *state) {
    TRY(fs_internal_reserve(&own->record, 8 * (FAILURE_WORDS + 1), 1));
    *(word *)own->record.address = 0;
    own->queue[QUEUE_SERVE] = (word)serve;
    state[RUN_DEVICE] = (word)own;
    state[RUN_DEVICE_FAILURE] = own->record.address;
    state[RUN_KERNELS] = (word)own->engine->program->gpu->handles;
    return CHECKED(cuEventCreate(&own->finished, CU_EVENT_DISABLE_TIMING));
}

static fs_status attach(fs_engine *engine, context *run) {
    int count = fs_input_count(engine) + fs_output_count(engine);
    worker *own = run->worker = calloc(1, sizeof *own + count * (sizeof(word) + sizeof(placed)));
    if (!own) return NO_MEMORY();
    own->engine = engine;
    own->tensor_count = count;
    own->tensors = (placed *)(own->addresses + count);
    return IN_CONTEXT(engine, equip(own, run->state));
}

static fs_status free_all(worker *own, memory *blocks, int count) {
    fs_internal_drop_replays(&own->replays);
    for (int n = 0; n < count; n++) fs_internal_free(blocks + n, 0);
    for (int n = 0; n < MAX_STREAMS; n++) fs_internal_free(own->scratch + n, 0);
    fs_internal_free(&own->staged, 0);
    fs_internal_free(&own->pinned, 1);
    fs_internal_free(&own->for_cpu, 1);
    fs_internal_free(&own->record, 1);
    if (own->finished) cuda.cuEventDestroy_v2(own->finished);
    return FS_OK;
}

/* The last block is the pool's, and is all that it leaves. */
static void detach(fs_engine *engine, context *run) {
    memory *blocks = (memory *)run->state[RUN_BLOCKS];
    int count = engine->program->blocks;
    if (run->worker) (void)IN_CONTEXT(engine, free_all(run->worker, blocks, count));
    memset(blocks, 0, count * sizeof *blocks);
    free(run->worker);
}

static fs_status upload_weights(const program *program, weight_set *set) {
    const size_t *sizes = program->gpu->weight_bytes;
    memory all = {0, 0};
    word total = 0;
    for (int n = 0; n < program->weight_count; n++) total += aligned(sizes[n]);
    TRY(fs_internal_reserve(&all, total, 0));
    set->on_gpu[0] = all.address;
    for (int n = 0; n < program->weight_count; n++) {
        word source = (word)set->addresses[n];
        if (sizes[n]) CALL(cuMemcpyAsync(set->on_gpu[n], source, sizes[n], CU_STREAM_PER_THREAD));
        set->on_gpu[n + 1] = set->on_gpu[n] + aligned(sizes[n]);
    }
    return CHECKED(cuStreamSynchronize(CU_STREAM_PER_THREAD));
}

static fs_status place_weights(const fs_engine *engine, weight_set *set) {
    set->on_gpu = calloc(engine->program->weight_count + 1, sizeof(word));
    if (!set->on_gpu) return NO_MEMORY();
    return IN_CONTEXT(engine, upload_weights(engine->program, set));
}

static void drop_weights(const fs_engine *engine, weight_set *set) {
    (void)IN_CONTEXT(engine, (fs_internal_free(&(memory){set->on_gpu[0], 0}, 0), FS_OK));
    free(set->on_gpu);
}

static fs_status unload(const fs_engine *engine) {
    for (int n = 0; n < engine->program->gpu->variant_count; n++)
        if (engine->gpu->loaded[n].module) cuda.cuModuleUnload(engine->gpu->loaded[n].module);
    return FS_OK;
}

static void close_gpu(fs_engine *engine) {
    (void)IN_CONTEXT(engine, unload(engine));
    free(engine->gpu);
}

SHARED const gpu_runtime fs_internal_gpu_runtime = {
    fs_internal_open, close_gpu, place_weights, drop_weights, attach, detach,
    run,              deliver,   is_finished,   finish,
};
