/* Run exported Firesteel engines. Every function may be called from any thread. */
#ifndef FIRESTEEL_H
#define FIRESTEEL_H

#include <stddef.h>
#include <stdint.h>

#include "firesteel_status.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FS_MAX_RANK 16

/* The numbers are ONNX's. A spec names any other type, which has one byte for each element. */
typedef enum fs_dtype {
    FS_OTHER = 0,
    FS_FLOAT32 = 1,
    FS_UINT8 = 2,
    FS_INT8 = 3,
    FS_UINT16 = 4,
    FS_INT16 = 5,
    FS_INT32 = 6,
    FS_INT64 = 7,
    FS_BOOL = 9,
    FS_FLOAT16 = 10,
    FS_FLOAT64 = 11,
    FS_UINT32 = 12,
    FS_UINT64 = 13,
    FS_COMPLEX64 = 14,
    FS_COMPLEX128 = 15,
    FS_BFLOAT16 = 16
} fs_dtype;

/* An input, an output or a weight. */
typedef struct fs_spec {
    const char *name;
    fs_dtype dtype;
    const char *dtype_name;
    size_t element_bytes;
    int rank;
    int64_t shape[FS_MAX_RANK]; /* -1 for a free size. */
} fs_spec;

/* Dense, row-major elements. `bytes` is how much memory there is at `data`. For an engine on a GPU,
 * an input or an output may be in a GPU's memory. */
typedef struct fs_tensor {
    void *data;
    size_t bytes;
    fs_dtype dtype;
    int rank;
    int64_t shape[FS_MAX_RANK];
} fs_tensor;

typedef struct fs_model fs_model; /* An export's own header declares its one. */
typedef struct fs_engine fs_engine;
typedef struct fs_stream fs_stream;
typedef struct fs_future fs_future;

/* The message for the calling thread's last failure. It lasts until that thread's next one. */
const char *fs_last_error(void);

/* `threads` caps the threads of one run, and 0 means one for each usable core. It takes the first
 * GPU if the model has code that runs there, and else the CPU. */
fs_status fs_engine_create(const fs_model *model, int threads, fs_engine **engine);
/* The same, on "cpu", "cuda" or a GPU such as "cuda:1". NULL leaves the choice open. */
fs_status fs_engine_create_on(const fs_model *model, const char *device, int threads,
                              fs_engine **engine);
/* Runs that are queued on streams still finish. */
void fs_engine_destroy(fs_engine *engine);
const char *fs_engine_target(const fs_engine *engine);
const char *fs_engine_device(const fs_engine *engine);

/* Each spec is NULL for an index out of range. Only a refittable engine has weights. */
int fs_input_count(const fs_engine *engine);
int fs_output_count(const fs_engine *engine);
int fs_weight_count(const fs_engine *engine);
const fs_spec *fs_input(const fs_engine *engine, int index);
const fs_spec *fs_output(const fs_engine *engine, int index);
const fs_spec *fs_weight(const fs_engine *engine, int index);

/* From the inputs' ranks and shapes, set all but `data` of each output. A size that data decides
 * is -1, and then `bytes` is 0. Here and below there is a tensor for each input and each output. */
fs_status fs_infer_shapes(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs);

/* An output whose `data` is NULL gets new memory, for the caller to `free`. Any other must have
 * enough `bytes`, and may overlap an input. The run sets each one's type and shape. After a
 * failure there is nothing to free. On a GPU it follows the work on the legacy default stream, and
 * returns when the GPU has finished it. */
fs_status fs_run(fs_engine *engine, const fs_tensor *inputs, fs_tensor *outputs);

/* Replace some weights. Each run sees all the old ones or all the new, and after a failure
 * nothing has changed. The values are copied, from the host's memory. */
fs_status fs_refit(fs_engine *engine, int count, const char *const *names, const fs_tensor *values);

/* Work on one stream runs in order, and streams run side by side. */
fs_status fs_stream_create(fs_stream **stream);
void fs_stream_synchronize(fs_stream *stream);
void fs_stream_destroy(fs_stream *stream); /* It waits for the stream's work. */

/* Queue `fs_run`. The inputs' data, and `outputs` itself, must last until the future is done. */
fs_status fs_run_async(fs_engine *engine, fs_stream *stream, const fs_tensor *inputs,
                       fs_tensor *outputs, fs_future **future);
/* Put a run on the caller's `CUstream` or `cudaStream_t`, whose later work then follows it. If
 * every tensor is in a GPU's memory, and the plan never has to wait for the GPU, this does not wait
 * either. The outputs' shapes are set at once. The future has any failure that a kernel finds, and
 * holds the run's working memory until it is waited for. It cannot be cancelled. */
fs_status fs_enqueue(fs_engine *engine, void *cuda_stream, const fs_tensor *inputs,
                     fs_tensor *outputs, fs_future **future);
fs_status fs_future_wait(fs_future *future); /* The run's status, and its message. */
int fs_future_done(fs_future *future);
void fs_future_cancel(fs_future *future);  /* Unless it is over, the run ends as cancelled. */
void fs_future_destroy(fs_future *future); /* It waits for the run. */

#ifdef __cplusplus
}
#endif
#endif
