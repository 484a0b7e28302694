/* Engines, and the path from a caller's tensors to the compiled plan and back. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

/* The index of a GPU, -1 for the CPU, or less for a name that is neither. */
static int parse_device(const char *name) {
    if (!strcmp(name, "cpu")) return -1;
    if (!strcmp(name, "cuda")) return 0;
    if (strncmp(name, "cuda:", 5)) return -2;
    size_t digits = strspn(name + 5, "0123456789");
    return digits && digits < 10 && !name[5 + digits] ? atoi(name + 5) : -2;
}

/* Take the first program that can run. The last failure is the one to report. */
static fs_status choose(fs_engine *engine, const char *device) {
    int index = device ? parse_device(device) : 0;
    if (index < -1)
        return fs_internal_fail(FS_DEVICE_ERROR, "there is no device '%s'. Name 'cpu', 'cuda' or "
                                                 "'cuda:1'", device);
    const program *each = engine->model->programs, *end = each + engine->model->program_count;
    fs_status status = FS_OK;
    for (; each < end; each++) {
        if (device && (index >= 0) != (each->gpu != NULL)) continue;
        engine->program = each;
        if (!each->is_supported())
            status = fs_internal_fail(FS_TARGET_ERROR, "this CPU cannot run %s code", each->target);
        else if (!each->gpu || !(status = GPU(engine)->open(engine, index)))
            return FS_OK;
    }
    if (status) return status;
    return fs_internal_fail(FS_TARGET_ERROR, "this export has no code for '%s'", device);
}

static fs_status set_up(fs_engine *engine) {
    const program *best = engine->program;
    fs_status status = best->pool_digest ? fs_internal_pool(best, &engine->pool) : FS_OK;
    if (status) return status;
    size_t stored = best->weight_count, originals = best->recipe ? best->recipe->input_count : 0;
    weight_set *weights = calloc(1, sizeof *weights + (stored + originals) * sizeof(void *));
    if (!(engine->weights = weights)) return NO_MEMORY();
    weights->users = 1;
    memcpy(weights->addresses, best->weights, stored * sizeof(void *));
    memcpy(weights->addresses + stored, best->originals, originals * sizeof(void *));
    return engine->gpu ? GPU(engine)->place_weights(engine, weights) : FS_OK;
}

SHARED fs_status fs_engine_create_on(const fs_model *model, const char *device, int threads,
                                     fs_engine **result) {
    NEED(model && result);
    *result = NULL;
    NEED(threads >= 0 && threads <= MAX_THREADS);
    if (strcmp(model->release, RELEASE))
        return fs_internal_fail(FS_ENGINE_FILE_ERROR,
                                "this program links exports from Firesteel %s and %s. "
                                "Export them all with one release", model->release, RELEASE);
    fs_engine *engine = malloc(sizeof *engine);
    if (!engine) return NO_MEMORY();
    threads = threads ? threads : fs_internal_usable_cores();
    *engine = (fs_engine){.model = model, .threads = threads, .users = 1, .device = "cpu"};
    fs_status status = choose(engine, device);
    if (!status) status = set_up(engine);
    if (status) return fs_engine_destroy(engine), status;
    *result = engine;
    return FS_OK;
}

SHARED fs_status fs_engine_create(const fs_model *model, int threads, fs_engine **result) {
    return fs_engine_create_on(model, NULL, threads, result);
}

SHARED void fs_internal_release(const fs_engine *engine, weight_set *weights) {
    if (!weights || __atomic_sub_fetch(&weights->users, 1, __ATOMIC_ACQ_REL)) return;
    if (weights->on_gpu) GPU(engine)->drop_weights(engine, weights);
    free(weights->memory);
    free(weights);
}

static void destroy_context(fs_engine *engine, context *run) {
    if (engine->gpu) GPU(engine)->detach(engine, run);
    if (engine->pool) engine->pool->owner->code->table[TABLE_RELEASE](run->state, 0);
    free(run);
}

SHARED void fs_engine_destroy(fs_engine *engine) {
    if (!engine || __atomic_sub_fetch(&engine->users, 1, __ATOMIC_ACQ_REL)) return;
    for (context *run; (run = engine->idle); destroy_context(engine, run)) engine->idle = run->next;
    fs_internal_release(engine, engine->weights);
    if (engine->gpu) GPU(engine)->close(engine);
    free(engine);
}

SHARED const char *fs_engine_target(const fs_engine *e) { return e ? e->program->target : ""; }
SHARED const char *fs_engine_device(const fs_engine *e) { return e ? e->device : ""; }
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

static fs_status take_context(fs_engine *engine, context **taken) {
    fs_internal_lock();
    if (engine->pool) fs_internal_grow(engine->pool, engine->threads - 1);
    context *run = *taken = engine->idle;
    if (run) engine->idle = run->next;
    fs_internal_unlock();
    if (run) return FS_OK;
    const fs_model *model = engine->model;
    const program *program = engine->program;
    size_t blocks = program->blocks + 1, tensors = model->input_count + model->output_count;
    size_t words = TABLE_SIZE + 2 * blocks + tensors * (1 + FS_MAX_RANK);
    if (!(run = *taken = calloc(1, sizeof *run + words * sizeof(word)))) return NO_MEMORY();
    word *state = run->state, *table = run->rest;
    memcpy(table, engine->gpu ? program->code->gpu_table : engine->pool->owner->code->table,
           sizeof program->code->table);
    table[TABLE_CALL_HOST] = (word)check_in;
    state[RUN_TABLE] = (word)table;
    state[RUN_BLOCKS] = (word)(table + TABLE_SIZE);
    state[RUN_TENSORS] = (word)(table + TABLE_SIZE + 2 * blocks);
    state[RUN_BLOCK_COUNT] = blocks;
    state[RUN_THREADS] = engine->threads;
    state[RUN_FUNCTIONS] = (word)program->operators;
    if (engine->gpu) {
        fs_status status = GPU(engine)->attach(engine, run);
        if (status) destroy_context(engine, run);
        return status;
    }
    state[RUN_DEVICE] = (word)engine->pool->memory;
    state[RUN_KERNELS] = (word)program->code->kernels;
    state[RUN_DEVICE_FAILURE] = (word)(state + RUN_FAILURE);
    return FS_OK;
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
    if (number <= 0) return number ? status : NO_MEMORY(); /* At -1 the message is set. */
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
    context *run;
    fs_status status = take_context(engine, &run);
    if (status) return status;
    word *found[fs_output_count(engine) + 1];
    status = infer(engine, run->state, inputs, found);
    for (int n = 0; !status && n < fs_output_count(engine); n++) {
        size_t bytes = dense_bytes(fs_output(engine, n), found[n] + 1);
        describe(outputs + n, fs_output(engine, n), found[n] + 1);
        outputs[n].bytes = bytes == SIZE_MAX ? 0 : bytes;
    }
    give_back(engine, run);
    return status;
}

static int overlaps(const fs_tensor *tensor, const fs_tensor *others, int count,
                    const fs_tensor *allowed) {
    uintptr_t start = (uintptr_t)tensor->data;
    for (const fs_tensor *other = others; other < others + count; other++)
        if (other != allowed && other->data && start < (uintptr_t)other->data + other->bytes &&
            (uintptr_t)other->data < start + tensor->bytes)
            return 1;
    return 0;
}

/* Whether kernels cannot write it in place. An update may be given the very memory of its input. */
static int is_shared(const fs_engine *engine, const fs_tensor *inputs, const fs_tensor *outputs,
                     int n) {
    int updated = engine->program->updated[n];
    int is_same = updated >= 0 && inputs[updated].data == outputs[n].data;
    const fs_tensor *allowed = is_same ? inputs + updated : NULL;
    return overlaps(outputs + n, inputs, fs_input_count(engine), allowed) ||
           overlaps(outputs + n, outputs, fs_output_count(engine), outputs + n);
}

/* `fresh` collects new memory for outputs, to be handed over or freed. */
static fs_status execute(fs_engine *engine, request *asked, const fs_tensor *inputs,
                         fs_tensor *outputs, void **fresh) {
    int count = fs_output_count(engine);
    word *found[count + 1], *state = asked->context->state;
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
            if (!place || (!has_run && is_shared(engine, inputs, outputs, n))) {
                if (posix_memalign(fresh + n, 64, whole_lines(bytes + 1))) return NO_MEMORY();
                place = fresh[n];
            }
            if (!has_run) found[n][0] = (word)place;
        }
        if (has_run) break;
        status = explain(engine, state, engine->gpu ? GPU(engine)->run(asked->context, asked)
                                                    : engine->program->code->run(state, 0));
    }
    for (int n = 0; !status && n < count; n++) {
        size_t bytes = dense_bytes(fs_output(engine, n), found[n] + 1);
        void *place = outputs[n].data ? outputs[n].data : fresh[n], *result = (void *)found[n][0];
        if (place != result && engine->gpu)
            status = GPU(engine)->copy(asked->context, place, result, bytes);
        else if (place != result)
            memcpy(place, result, bytes);
    }
    for (int n = 0; !status && n < count; n++) {
        if (!outputs[n].data) {
            outputs[n].data = fresh[n];
            outputs[n].bytes = dense_bytes(fs_output(engine, n), found[n] + 1);
            fresh[n] = NULL;
        }
        describe(outputs + n, fs_output(engine, n), found[n] + 1);
    }
    return status;
}

static void let_go(fs_engine *engine, request *asked) {
    give_back(engine, asked->context);
    fs_internal_release(engine, asked->weights);
}

SHARED fs_status fs_internal_run(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs,
                                 request *asked) {
    for (int n = 0; n < fs_input_count(engine); n++) {
        fs_status status = fs_internal_check("input", fs_input(engine, n), inputs + n);
        if (status) return status;
    }
    word seed = 0;
    if (engine->program->uses_seed && getentropy(&seed, sizeof seed))
        return fs_internal_fail(FS_DEVICE_ERROR, "the system gave no random seed");
    fs_status status = take_context(engine, &asked->context);
    if (status) return status;
    word *state = asked->context->state;
    fs_internal_lock();
    asked->weights = engine->weights;
    __atomic_add_fetch(&asked->weights->users, 1, __ATOMIC_RELAXED);
    state[RUN_CANCEL] = asked->is_cancelled;
    asked->state = state;
    fs_internal_unlock();
    state[RUN_WEIGHTS] = (word)asked->weights->addresses;
    state[RUN_SEED] = seed & INT64_MAX;

    void *fresh[fs_output_count(engine) + 1];
    memset(fresh, 0, sizeof fresh);
    status = execute(engine, asked, inputs, outputs, fresh);
    for (int n = 0; n < fs_output_count(engine); n++) free(fresh[n]);

    fs_internal_lock();
    asked->state = NULL;
    fs_internal_unlock();
    if (!asked->is_deferred) let_go(engine, asked);
    return status;
}

/* Wait for a run that was left on a CUDA stream. */
SHARED fs_status fs_internal_finish(fs_engine *engine, request *asked) {
    fs_status status = explain(engine, asked->context->state, GPU(engine)->finish(asked->context));
    let_go(engine, asked);
    return status;
}

SHARED fs_status fs_run(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs) {
    NEED(engine && outputs && (inputs || !fs_input_count(engine)));
    return fs_internal_run(engine, inputs, outputs, &(request){0});
}
