/* Find the driver, a GPU and its memory. */
#include "gpu.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>

SHARED driver fs_internal_driver;

SHARED fs_status fs_internal_explain_driver(CUresult result) {
    if (!result) return FS_OK;
    const char *name = NULL;
    if (cuda.cuGetErrorName(result, &name) || !name) name = "an unknown error";
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return fs_internal_fail(FS_OUT_OF_MEMORY_ERROR, "the GPU is out of memory");
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        return fs_internal_fail(FS_TARGET_ERROR, "this driver cannot load the engine's kernels "
                                                 "(%s). Upgrade it", name);
    if (result == CUDA_ERROR_NO_DEVICE)
        return fs_internal_fail(FS_DEVICE_ERROR,
                                "the NVIDIA driver finds no GPU that this process may use");
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        return fs_internal_fail(FS_DEVICE_ERROR, "a forked process cannot use its parent's GPU");
    return fs_internal_fail(FS_DEVICE_ERROR, "the NVIDIA driver reports %s", name);
}

static const char *lacking;

static void load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, ...) if (!(*(void **)&cuda.name = dlsym(library, #name))) lacking = #name;
    if (library) {
        DRIVER_FUNCTIONS(FIND)
    }
}

static fs_status start_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!cuda.cuInit)
        return fs_internal_fail(FS_DEVICE_ERROR, "there is no NVIDIA driver on this machine");
    int version = 0;
    if (!lacking) {
        CALL(cuInit(0));
        CALL(cuDriverGetVersion(&version));
    }
    if (version >= OLDEST_DRIVER) return FS_OK;
    return fs_internal_fail(FS_DEVICE_ERROR, "the NVIDIA driver is too old. Upgrade it to 580");
}

SHARED fs_status fs_internal_open(fs_engine *engine, int index) {
    const gpu_program *program = engine->program->gpu;
    int count, major, minor;
    CUdevice device;
    CUcontext context;
    TRY(start_driver());
    CALL(cuDeviceGetCount(&count));
    if (index >= count)
        return fs_internal_fail(FS_DEVICE_ERROR, "there is no device 'cuda:%d': the last is "
                                                 "'cuda:%d'", index, count - 1);
    CALL(cuDeviceGet(&device, index));
    CALL(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    CALL(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    int capability = 10 * major + minor, has_ptx = program->capability < 90;
    if (capability < program->capability || (capability > program->capability && !has_ptx))
        return fs_internal_fail(FS_TARGET_ERROR, "the engine is built for %s, but cuda:%d is sm_%d",
                                engine->program->target, index, capability);
    /* It is never released: to make it again would take a good part of a second. */
    CALL(cuDevicePrimaryCtxRetain(&context, device));
    engine->gpu = calloc(1, sizeof(gpu) + program->variant_count * sizeof *engine->gpu->loaded);
    if (!engine->gpu) return NO_MEMORY();
    *engine->gpu = (gpu){context, index, capability};
    snprintf(engine->device, sizeof engine->device, "cuda:%d", index);
    return FS_OK;
}

SHARED void fs_internal_free(memory *held, int is_pinned) {
    if (held->address && is_pinned) cuda.cuMemFreeHost((void *)held->address);
    if (held->address && !is_pinned) cuda.cuMemFree_v2(held->address);
    *held = (memory){0, 0};
}

/* Make it at least this large. If it grows, its contents are lost. */
SHARED fs_status fs_internal_reserve(memory *held, word bytes, int is_pinned) {
    if (held->address && held->bytes >= bytes) return FS_OK;
    if (held->address) bytes += bytes / 8; /* Or sizes that creep up allocate in every run. */
    fs_internal_free(held, is_pinned);
    void *host = NULL;
    CUdeviceptr device = 0;
    size_t asked = bytes ? bytes : 1;
    CUresult result = is_pinned ? cuda.cuMemHostAlloc(&host, asked, CU_MEMHOSTALLOC_DEVICEMAP)
                                : cuda.cuMemAlloc_v2(&device, asked);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return fs_internal_fail(FS_OUT_OF_MEMORY_ERROR, "could not get %" PRId64 " bytes %s", bytes,
                                is_pinned ? "of pinned memory" : "on the GPU");
    if (!result) *held = (memory){is_pinned ? (word)host : (word)device, bytes};
    return fs_internal_explain_driver(result);
}
