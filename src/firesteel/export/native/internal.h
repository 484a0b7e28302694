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
    function *table[TABLE_SIZE];
    function *const *kernels;
} program_code;

typedef struct {
    const char *target;
    int (*is_supported)(void);
    const program_code *code;
    const char *pool_digest;
    int blocks, uses_seed, weight_count;
    const void *const *weights;
    const failure *failures;
    /* The recipe's inputs are the model's own weights, and each output replaces a stored one. */
    const fs_model *recipe;
    const void *const *originals;
    const int *replaced;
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
    const void *addresses[];
} weight_set;

typedef struct context {
    word state[RUN_WORDS];
    struct context *next;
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
};

/* The way for another thread to stop a run. */
typedef struct {
    word is_cancelled, *state;
} canceller;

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
fs_status fs_internal_run(fs_engine *, const fs_tensor *, fs_tensor *, canceller *);
void fs_internal_release(weight_set *weights);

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
