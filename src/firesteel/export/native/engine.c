/* Engines, and the path from a caller's tensors to the compiled plan and back. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

SHARED fs_status fs_engine_create(const fs_model *model, int threads, fs_engine **result) {
    NEED(model && result);
    *result = NULL;
    NEED(threads >= 0 && threads <= MAX_THREADS);
    if (strcmp(model->release, RELEASE))
        return fs_internal_fail(FS_ENGINE_FILE_ERROR,
                                "this program links exports from Firesteel %s and %s. "
                                "Export them all with one release", model->release, RELEASE);
    const program *best = model->programs, *last = best + model->program_count - 1;
    for (; !best->is_supported(); best++)
        if (best == last)
            return fs_internal_fail(FS_TARGET_ERROR, "this CPU cannot run %s code", best->target);
    pool *workers;
    fs_status status = fs_internal_pool(best, &workers);
    if (status) return status;
    size_t stored = best->weight_count, originals = best->recipe ? best->recipe->input_count : 0;
    weight_set *weights = calloc(1, sizeof *weights + (stored + originals) * sizeof(void *));
    fs_engine *engine = weights ? malloc(sizeof *engine) : NULL;
    if (!engine) return free(weights), NO_MEMORY();
    weights->users = 1;
    memcpy(weights->addresses, best->weights, stored * sizeof(void *));
    memcpy(weights->addresses + stored, best->originals, originals * sizeof(void *));
    threads = threads ? threads : fs_internal_usable_cores();
    *engine = (fs_engine){model, best, workers, threads, .users = 1, .weights = weights};
    *result = engine;
    return FS_OK;
}

SHARED void fs_internal_release(weight_set *weights) {
    if (__atomic_sub_fetch(&weights->users, 1, __ATOMIC_ACQ_REL)) return;
    free(weights->memory);
    free(weights);
}

SHARED void fs_engine_destroy(fs_engine *engine) {
    if (!engine || __atomic_sub_fetch(&engine->users, 1, __ATOMIC_ACQ_REL)) return;
    for (context *run; (run = engine->idle); free(run)) {
        engine->idle = run->next;
        engine->pool->owner->code->table[TABLE_RELEASE](run->state, 0);
    }
    fs_internal_release(engine->weights);
    free(engine);
}

SHARED const char *fs_engine_target(const fs_engine *e) { return e ? e->program->target : ""; }
SHARED int fs_input_count(const fs_engine *e) { return e ? e->model->input_count : 0; }
SHARED int fs_output_count(const fs_engine *e) { return e ? e->model->output_count : 0; }

SHARED const fs_spec *fs_input(const fs_engine *e, int n) {
    return n >= 0 && n < fs_input_count(e) ? e->model->specs + n : NULL;
}

SHARED const fs_spec *fs_output(const fs_engine *e, int n) {
    return n >= 0 && n < fs_output_count(e) ? e->model->specs + fs_input_count(e) + n : NULL;
}

static fs_status check_rank(const char *role, const fs_spec *spec, const fs_tensor *tensor) {
    if (tensor->rank == spec->rank) return FS_OK;
    return fs_internal_fail(FS_SHAPE_ERROR, "%s '%s' has rank %d, but needs rank %d", role,
                            spec->name, tensor->rank, spec->rank);
}

static fs_status check_room(const char *role, const fs_spec *spec, size_t room, size_t bytes) {
    if (bytes <= room) return FS_OK;
    return fs_internal_fail(FS_INPUT_ERROR, "%s '%s' has %zu bytes, but its shape needs %zu", role,
                            spec->name, room, bytes);
}

SHARED fs_status fs_internal_check(const char *role, const fs_spec *spec, const fs_tensor *tensor) {
    if (tensor->dtype != spec->dtype)
        return fs_internal_fail(FS_INPUT_ERROR, "%s '%s' has type %d, but needs %d (%s)", role,
                                spec->name, tensor->dtype, spec->dtype, spec->dtype_name);
    fs_status status = check_rank(role, spec, tensor);
    if (status) return status;
    size_t bytes = dense_bytes(spec, tensor->shape);
    if (bytes == SIZE_MAX)
        return fs_internal_fail(FS_SHAPE_ERROR, "%s '%s' has a negative or an enormous size", role,
                                spec->name);
    return check_room(role, spec, tensor->data ? tensor->bytes : 0, bytes);
}

/* An exported plan calls no operator, and there are no signals of Python's to handle. */
static word check_in(word *state, word unused) { return (void)state, (void)unused, 0; }

static context *take_context(fs_engine *engine) {
    fs_internal_lock();
    fs_internal_grow(engine->pool, engine->threads - 1);
    context *run = engine->idle;
    if (run) engine->idle = run->next;
    fs_internal_unlock();
    if (run) return run;
    const fs_model *model = engine->model;
    size_t blocks = engine->program->blocks + 1, tensors = model->input_count + model->output_count;
    size_t words = TABLE_SIZE + 2 * blocks + tensors * (1 + FS_MAX_RANK);
    if (!(run = calloc(1, sizeof *run + words * sizeof(word)))) return NULL;
    word *state = run->state, *table = run->rest;
    for (int n = 0; n < TABLE_SIZE; n++)
        table[n] = (word)(n == TABLE_CALL_HOST ? check_in : engine->pool->owner->code->table[n]);
    state[RUN_TABLE] = (word)table;
    state[RUN_BLOCKS] = (word)(table + TABLE_SIZE);
    state[RUN_TENSORS] = (word)(table + TABLE_SIZE + 2 * blocks);
    state[RUN_BLOCK_COUNT] = blocks;
    state[RUN_DEVICE] = (word)engine->pool->memory;
    state[RUN_KERNELS] = (word)engine->program->code->kernels;
    state[RUN_THREADS] = engine->threads;
    state[RUN_DEVICE_FAILURE] = (word)(state + RUN_FAILURE);
    return run;
}

static void give_back(fs_engine *engine, context *run) {
    fs_internal_lock();
    run->next = engine->idle;
    engine->idle = run;
    fs_internal_unlock();
}

/* Turn the plan's status and its failure record into ours. */
static fs_status explain(const fs_engine *engine, word *state, word status) {
    word number = state[RUN_FAILURE];
    state[RUN_FAILURE] = 0;
    if (status == FS_OK) return FS_OK;
    if (status == FS_CANCELLED_ERROR) return fs_internal_fail(status, "the run was cancelled");
    if (!number) return NO_MEMORY();
    const failure *failed = engine->program->failures + number - 1;
    char text[MESSAGE_BYTES] = "";
    for (const message_part *part = failed->parts; part->text; part++) {
        size_t used = strlen(text);
        if (part->detail < 0)
            snprintf(text + used, sizeof text - used, "%s", part->text);
        else
            snprintf(text + used, sizeof text - used, "%" PRId64,
                     state[RUN_FAILURE + 1 + part->detail]);
    }
    return fs_internal_fail(failed->status, "%s", text);
}

/* Describe the inputs to the plan, and find each output's descriptor, with its sizes set. */
static fs_status infer(const fs_engine *engine, word *state, const fs_tensor *inputs,
                       word **found) {
    word *next = (word *)state[RUN_TENSORS];
    for (int n = 0; n < fs_input_count(engine); next += 1 + inputs[n++].rank) {
        fs_status status = check_rank("input", fs_input(engine, n), inputs + n);
        if (status) return status;
        next[0] = (word)inputs[n].data;
        memcpy(next + 1, inputs[n].shape, inputs[n].rank * sizeof(word));
    }
    for (int n = 0; n < fs_output_count(engine); next += 1 + fs_output(engine, n++)->rank)
        found[n] = next;
    return explain(engine, state, engine->program->code->infer(state, 0));
}

static void describe(fs_tensor *tensor, const fs_spec *spec, const word *shape) {
    tensor->dtype = spec->dtype;
    tensor->rank = spec->rank;
    memcpy(tensor->shape, shape, spec->rank * sizeof(word));
}

SHARED fs_status fs_infer_shapes(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs) {
    NEED(engine && outputs && (inputs || !fs_input_count(engine)));
    context *run = take_context(engine);
    if (!run) return NO_MEMORY();
    word *found[fs_output_count(engine) + 1];
    fs_status status = infer(engine, run->state, inputs, found);
    for (int n = 0; !status && n < fs_output_count(engine); n++) {
        size_t bytes = dense_bytes(fs_output(engine, n), found[n] + 1);
        describe(outputs + n, fs_output(engine, n), found[n] + 1);
        outputs[n].bytes = bytes == SIZE_MAX ? 0 : bytes;
    }
    give_back(engine, run);
    return status;
}

static int overlaps(const fs_tensor *tensor, const fs_tensor *others, int count) {
    uintptr_t start = (uintptr_t)tensor->data;
    for (const fs_tensor *other = others; other < others + count; other++)
        if (other != tensor && other->data && start < (uintptr_t)other->data + other->bytes &&
            (uintptr_t)other->data < start + tensor->bytes)
            return 1;
    return 0;
}

/* `fresh` collects new memory for outputs, to be handed over or freed. */
static fs_status execute(fs_engine *engine, word *state, const fs_tensor *inputs,
                         fs_tensor *outputs, void **fresh) {
    int count = fs_output_count(engine);
    word *found[count + 1];
    fs_status status = infer(engine, state, inputs, found);
    /* The first round places the outputs whose sizes are known, and the second the rest. */
    for (int has_run = 0; !status && has_run < 2; has_run++) {
        for (int n = 0; n < count; n++) {
            const fs_spec *spec = fs_output(engine, n);
            size_t bytes = dense_bytes(spec, found[n] + 1);
            void *place = outputs[n].data;
            if (bytes == SIZE_MAX || fresh[n]) continue;
            if (place && (status = check_room("output", spec, outputs[n].bytes, bytes)))
                return status;
            int is_shared = overlaps(outputs + n, inputs, fs_input_count(engine)) ||
                            overlaps(outputs + n, outputs, count);
            if (!place || (is_shared && !has_run)) {
                if (posix_memalign(fresh + n, 64, whole_lines(bytes + 1))) return NO_MEMORY();
                place = fresh[n];
            }
            if (!has_run) found[n][0] = (word)place;
        }
        if (!has_run) status = explain(engine, state, engine->program->code->run(state, 0));
    }
    for (int n = 0; !status && n < count; n++) {
        size_t bytes = dense_bytes(fs_output(engine, n), found[n] + 1);
        if (!outputs[n].data) {
            outputs[n].data = fresh[n];
            outputs[n].bytes = bytes;
            fresh[n] = NULL;
        }
        if ((word)outputs[n].data != found[n][0])
            memcpy(outputs[n].data, (void *)found[n][0], bytes);
        describe(outputs + n, fs_output(engine, n), found[n] + 1);
    }
    return status;
}

SHARED fs_status fs_internal_run(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs,
                                 canceller *cancel) {
    for (int n = 0; n < fs_input_count(engine); n++) {
        fs_status status = fs_internal_check("input", fs_input(engine, n), inputs + n);
        if (status) return status;
    }
    word seed = 0;
    if (engine->program->uses_seed && getentropy(&seed, sizeof seed))
        return fs_internal_fail(FS_DEVICE_ERROR, "the system gave no random seed");
    context *run = take_context(engine);
    if (!run) return NO_MEMORY();
    word *state = run->state;
    fs_internal_lock();
    weight_set *weights = engine->weights;
    __atomic_add_fetch(&weights->users, 1, __ATOMIC_RELAXED);
    state[RUN_CANCEL] = cancel->is_cancelled;
    cancel->state = state;
    fs_internal_unlock();
    state[RUN_WEIGHTS] = (word)weights->addresses;
    state[RUN_SEED] = seed & INT64_MAX;

    void *fresh[fs_output_count(engine) + 1];
    memset(fresh, 0, sizeof fresh);
    fs_status status = execute(engine, state, inputs, outputs, fresh);
    for (int n = 0; n < fs_output_count(engine); n++) free(fresh[n]);

    fs_internal_lock();
    cancel->state = NULL;
    fs_internal_unlock();
    give_back(engine, run);
    fs_internal_release(weights);
    return status;
}

SHARED fs_status fs_run(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs) {
    NEED(engine && outputs && (inputs || !fs_input_count(engine)));
    return fs_internal_run(engine, inputs, outputs, &(canceller){0});
}
