/* What the files of the GPU's runtime share. They do for C what runtime/cuda does for Python. */
#include "internal.h"

#include "gpu_driver.h"

#define MEMBER(name, ...) CUresult (*name)(__VA_ARGS__);
typedef struct {
    DRIVER_FUNCTIONS(MEMBER)
} driver;
extern driver fs_internal_driver;
#define cuda fs_internal_driver

/* An engine's share of its GPU. Each variant is loaded when it is first launched. */
struct gpu {
    CUcontext context;
    int index, capability;
    struct {
        CUmodule module;
        CUfunction function;
    } loaded[];
};

typedef struct {
    word address, bytes;
} memory;

/* An input or an output. The plan is given a token for it, so that a graph fits any address. */
typedef struct {
    word *descriptor, given, bytes, offset; /* `offset` is -1 unless it is staged. */
    int is_pageable; /* Then it crosses the bus from a pinned twin. */
} placed;

typedef struct replay replay;
enum { MOST_SEEN = 1024, FAILURE_WORDS = RUN_HOST_CALL - RUN_FAILURE };

/* The GPU's side of one context. */
struct worker {
    word queue[QUEUE_WORDS]; /* First, as the plan's table knows only this. */
    fs_engine *engine;
    const weight_set *weights;
    CUstream stream;
    CUevent finished;
    int is_deferred;
    fs_status status; /* Of the first request that failed. */
    /* Kernels report into `record`, which is pinned and has one more word for reading sizes. */
    memory record, staged, pinned, for_cpu, scratch[MAX_STREAMS];
    replay *replays; /* The most recent first. */
    struct {
        uint32_t hash, count;
    } seen[MOST_SEEN];
    int tensor_count;
    placed *tensors;
    word addresses[]; /* What the tokens stand for. */
};

fs_status fs_internal_explain_driver(CUresult result);
fs_status fs_internal_open(fs_engine *engine, int index);
fs_status fs_internal_reserve(memory *held, word bytes, int is_pinned);
void fs_internal_free(memory *held, int is_pinned);
fs_status fs_internal_send(worker *own, const word *queue, word words);
void fs_internal_drop_replays(replay **first);

#define TRY(call)                              \
    do {                                       \
        fs_status failed_ = (call);            \
        if (failed_ != FS_OK) return failed_;  \
    } while (0)
#define CHECKED(call) fs_internal_explain_driver(cuda.call)
#define CALL(call) TRY(CHECKED(call))

static inline word token(int tensor) { return -1 - tensor; }

static inline word resolve(const worker *own, word address) {
    return address < 0 ? own->addresses[token(address)] : address;
}

static inline word aligned(word bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
