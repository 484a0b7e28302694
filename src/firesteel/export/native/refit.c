/* New weights. The recipe, which is itself a model, packs them into fresh memory. */
#include "internal.h"

#include <sys/mman.h>

#define HUGE_PAGE (2 << 20)

SHARED int fs_weight_count(const fs_engine *e) {
    return e && e->program->recipe ? e->program->recipe->input_count : 0;
}

SHARED const fs_spec *fs_weight(const fs_engine *e, int n) {
    return n >= 0 && n < fs_weight_count(e) ? e->program->recipe->specs + n : NULL;
}

/* Put each new value among `sources`, at its weight's number. */
static fs_status match(const fs_engine *engine, int count, const char *const *names,
                       const fs_tensor *values, const void **sources) {
    for (int given = 0; given < count; given++) {
        NEED(names[given]);
        const fs_spec *spec, *found = NULL;
        /* A weight is listed again for each further copy of the graph that reads it. */
        for (int n = 0; (spec = fs_weight(engine, n)); n++) {
            if (strcmp(spec->name, names[given])) continue;
            fs_status status = fs_internal_check("weight", found = spec, values + given);
            if (status) return status;
            if (memcmp(spec->shape, values[given].shape, spec->rank * sizeof(word)))
                return fs_internal_fail(FS_SHAPE_ERROR, "weight '%s' has the wrong shape",
                                        spec->name);
            sources[n] = values[given].data;
        }
        if (!found)
            return fs_internal_fail(FS_INPUT_ERROR, "the engine has no weight named '%s'",
                                    names[given]);
    }
    return FS_OK;
}

/* Fill a copy of the old set with the originals in `sources`, and with what the recipe makes. */
static fs_status pack(const fs_engine *engine, const void **sources, fs_tensor *tensors,
                      weight_set *set) {
    const program *program = engine->program;
    const fs_model *recipe = program->recipe;
    int inputs = recipe->input_count, count = inputs + recipe->output_count;
    size_t total = 64;
    for (int n = 0; n < count; n++) {
        const fs_spec *spec = recipe->specs + n;
        size_t bytes = dense_bytes(spec, spec->shape);
        tensors[n] = (fs_tensor){NULL, bytes, spec->dtype, spec->rank, {0}};
        memcpy(tensors[n].shape, spec->shape, sizeof spec->shape);
        total += whole_lines(bytes);
    }
    if (posix_memalign(&set->memory, total < HUGE_PAGE ? 64 : HUGE_PAGE, total)) return NO_MEMORY();
    /* A fault for each small page would take half of the time. A kernel may refuse the advice. */
    if (total >= HUGE_PAGE) madvise(set->memory, total, MADV_HUGEPAGE);
    char *next = set->memory;
    for (int n = 0; n < count; next += whole_lines(tensors[n++].bytes)) {
        int slot = n < inputs ? program->weight_count + n : program->replaced[n - inputs];
        if (n < inputs)
            memcpy(next, sources[n] ? sources[n] : set->addresses[slot], tensors[n].bytes);
        set->addresses[slot] = tensors[n].data = next;
    }
    fs_engine *packer;
    fs_status status = fs_engine_create(recipe, engine->threads, &packer);
    if (!status) status = fs_run(packer, tensors, tensors + inputs);
    fs_engine_destroy(packer);
    return !status && engine->gpu ? GPU(engine)->place_weights(engine, set) : status;
}

/* Of two refits at once, the later to finish starts again from the other's weights. */
static fs_status swap_in(fs_engine *engine, const void **sources, fs_tensor *tensors) {
    size_t bytes = (engine->program->weight_count + fs_weight_count(engine)) * sizeof(void *);
    for (;;) {
        weight_set *set = calloc(1, sizeof *set + bytes);
        if (!set) return NO_MEMORY();
        fs_internal_lock();
        weight_set *old = engine->weights;
        __atomic_add_fetch(&old->users, 1, __ATOMIC_RELAXED);
        fs_internal_unlock();
        set->users = 1;
        memcpy(set->addresses, old->addresses, bytes);
        fs_status status = pack(engine, sources, tensors, set);
        fs_internal_lock();
        int is_swapped = !status && engine->weights == old;
        if (is_swapped) engine->weights = set;
        fs_internal_unlock();
        fs_internal_release(engine, is_swapped ? old : set);
        fs_internal_release(engine, old);
        if (status || is_swapped) return status;
    }
}

SHARED fs_status fs_refit(fs_engine *engine, int count, const char *const *names,
                          const fs_tensor *values) {
    NEED(engine && count >= 0 && (!count || (names && values)));
    const fs_model *recipe = engine->program->recipe;
    if (!recipe) return fs_internal_fail(FS_OPTION_ERROR, "this engine is not refittable");
    const void **sources = calloc(recipe->input_count + 1, sizeof *sources);
    fs_tensor *tensors = calloc(recipe->input_count + recipe->output_count + 1, sizeof *tensors);
    fs_status status =
        sources && tensors ? match(engine, count, names, values, sources) : NO_MEMORY();
    if (!status) status = swap_in(engine, sources, tensors);
    free(sources);
    free(tensors);
    return status;
}
