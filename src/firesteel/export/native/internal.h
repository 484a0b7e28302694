/* What the runtime's files and an export's generated tables share. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "firesteel.h"

/* Every export carries the runtime. The linker keeps one copy, so all models share one pool. */
#define SHARED __attribute__((weak))

typedef int64_t word;
typedef word function(word *, word);

/* A message is a list of these, up to one with no text. */
typedef struct {
    const char *text;
    int detail; /* Which of the failure record's integers follows the text, or -1. */
} message_part;

typedef struct {
    fs_status status;
    const message_part *parts;
} failure;

typedef struct {
    function *run, *infer, *start_workers;
    function *table[TABLE_SIZE], *gpu_table[TABLE_SIZE]; /* The first is the pool's. */
    function *const *kernels;
} program_code;

/* These are the classes of format/cuda.py. */
typedef struct {
    int arguments[5], box[2], swizzle, element_bytes;
} tensor_map;

typedef struct {
    const char *name;
    const void *cubin, *ptx;
    int threads, shared_bytes, starts_early, map_count, parameter_count;
    const tensor_map *maps;
    const int *parameters;
} variant;

typedef struct {
    int buffers, first_variant;
    int written, fills, slot_count; /* The rest is for a kernel on the CPU. */
    const int *slots;
} gpu_kernel;

typedef struct {
    int stream, count; /* With a count of -1 it follows all. */
    const int *follows;
} turn;

typedef struct gpu gpu;
typedef struct worker worker;
typedef struct gpu_runtime gpu_runtime;

typedef struct {
    const gpu_runtime *runtime;
    int capability, is_direct, variant_count;
    const variant *variants;
    const gpu_kernel *kernels;
    const word *handles;
    const turn *turns;
    const size_t *weight_bytes;
} gpu_program;

typedef struct {
    const char *target;
    int (*is_supported)(void);
    const program_code *code;
    const char *pool_digest; /* NULL if it has no CPU kernel. */
    int blocks, uses_seed, weight_count;
    const void *const *weights;
    const failure *failures;
    /* The recipe's inputs are the model's own weights, and each output replaces a stored one. */
    const fs_model *recipe;
    const void *const *originals;
    const int *replaced;
    const int *updated;         /* For each output: the input that it may overwrite, or -1. */
    function *const *operators; /* The C bodies of custom operators. */
    const gpu_program *gpu;
} program;

struct fs_model {
    const char *release; /* Always first, as these structures may change between releases. */
    int input_count, output_count, program_count;
    const fs_spec *specs;    /* The inputs', and then the outputs'. */
    const program *programs; /* Best first. */
};

/* Addresses of the stored weights and then of the originals, and the memory of a refit's. */
typedef struct {
    int users;
    void *memory;
    word *on_gpu;
    const void *addresses[];
} weight_set;

typedef struct context {
    word state[RUN_WORDS];
    struct context *next;
    worker *worker;
    word rest[]; /* The blocks, and then the descriptors. */
} context;

typedef struct pool {
    word memory[POOL_BYTES / sizeof(word)];
    const program *owner;
    word workers;
    struct pool *next;
} pool;

struct fs_engine {
    const fs_model *model;
    const program *program;
    pool *pool;
    int threads, users;
    weight_set *weights;
    context *idle;
    gpu *gpu;
    char device[24];
};

/* How one run is to go, and what it holds while it does. */
typedef struct {
    word is_cancelled, *state; /* The way for another thread to stop it. */
    int is_queued;             /* On the caller's CUDA stream, */
    void *stream;
    int is_deferred; /* and then whether it is yet to be finished. */
    context *context;
    weight_set *weights;
} request;

/* Only an export with GPU code has this. `run` and `finish` leave their failures in the state. */
struct gpu_runtime {
    fs_status (*open)(fs_engine *, int index);
    void (*close)(fs_engine *);
    fs_status (*place_weights)(const fs_engine *, weight_set *);
    void (*drop_weights)(const fs_engine *, weight_set *);
    fs_status (*attach)(fs_engine *, context *);
    void (*detach)(fs_engine *, context *);
    fs_status (*run)(context *, request *);
    fs_status (*copy)(context *, void *destination, const void *source, size_t bytes);
    int (*is_finished)(context *);
    fs_status (*finish)(context *);
};
extern const gpu_runtime fs_internal_gpu_runtime;
#define GPU(engine) ((engine)->program->gpu->runtime)

/* One lock guards every list and count. It is never held while a kernel runs. */
void fs_internal_lock(void);
void fs_internal_unlock(void);
void fs_internal_wait(pthread_cond_t *changed);
void fs_internal_forget_streams(void);
int fs_internal_usable_cores(void);
fs_status fs_internal_pool(const program *program, pool **found);
void fs_internal_grow(pool *pool, word workers);

__attribute__((format(printf, 2, 3))) fs_status fs_internal_fail(fs_status, const char *, ...);
fs_status fs_internal_check(const char *role, const fs_spec *spec, const fs_tensor *tensor);
fs_status fs_internal_run(fs_engine *, const fs_tensor *, fs_tensor *, request *);
fs_status fs_internal_finish(fs_engine *, request *);
void fs_internal_release(const fs_engine *, weight_set *weights);

#define MESSAGE_BYTES 2048
#define NO_MEMORY() fs_internal_fail(FS_OUT_OF_MEMORY_ERROR, "could not get memory")
#define NEED(condition) \
    if (!(condition)) return fs_internal_fail(FS_OPTION_ERROR, "%s needs %s", __func__, #condition)

/* The size of a dense tensor, or SIZE_MAX if there can be none of that shape. */
static inline size_t dense_bytes(const fs_spec *spec, const int64_t *shape) {
    size_t bytes = spec->element_bytes;
    for (int axis = 0; axis < spec->rank; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return SIZE_MAX;
    return bytes;
}

static inline size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }
