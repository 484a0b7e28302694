/* The part of NVIDIA's driver that an export uses. It is looked up at run time, so an export needs
 * no CUDA toolkit, and still loads where there is no GPU. */

#ifndef CUDA_VERSION /* A test includes NVIDIA's own header first, to compare the two. */
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute,
    CUstreamCaptureStatus, CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle,
    CUtensorMapL2promotion, CUtensorMapFloatOOBfill;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;

typedef struct {
    _Alignas(64) uint64_t opaque[16];
} CUtensorMap;

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} CUgraphEdgeData;

typedef struct {
    CUfunction func;
    unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
    void **kernelParams, **extra;
    struct CUkern_st *kern;
    CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS;
#endif

#define DRIVER_CONSTANTS(X)                                   \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                            \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                          \
    X(CUDA_ERROR_NO_DEVICE, 100)                              \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                      \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                \
    X(CUDA_ERROR_NOT_READY, 600)                              \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)       \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)     \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                    \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                 \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)              \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                    \
    X(CU_MEMORYTYPE_HOST, 1)                                  \
    X(CU_MEMORYTYPE_DEVICE, 2)                                \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                           \
    X(CU_EVENT_DISABLE_TIMING, 2)                             \
    X(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)              \
    X(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)               \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                       \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                      \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                      \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                       \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                  \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

/* Each symbol, and its parameters. */
#define DRIVER_FUNCTIONS(X)                                                                       \
    X(cuInit, unsigned)                                                                           \
    X(cuDriverGetVersion, int *)                                                                  \
    X(cuGetErrorName, CUresult, const char **)                                                    \
    X(cuDeviceGetCount, int *)                                                                    \
    X(cuDeviceGet, CUdevice *, int)                                                               \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                  \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                            \
    X(cuCtxPushCurrent_v2, CUcontext)                                                             \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                            \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                       \
    X(cuMemFree_v2, CUdeviceptr)                                                                  \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                  \
    X(cuMemFreeHost, void *)                                                                      \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)              \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                  \
    X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                              \
    X(cuStreamSynchronize, CUstream)                                                              \
    X(cuStreamGetCtx, CUstream, CUcontext *)                                                      \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                     \
    X(cuEventCreate, CUevent *, unsigned)                                                         \
    X(cuEventDestroy_v2, CUevent)                                                                 \
    X(cuEventRecord, CUevent, CUstream)                                                           \
    X(cuEventQuery, CUevent)                                                                      \
    X(cuEventSynchronize, CUevent)                                                                \
    X(cuModuleLoadData, CUmodule *, const void *)                                                 \
    X(cuModuleUnload, CUmodule)                                                                   \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                  \
    X(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int)                                  \
    X(cuTensorMapEncodeTiled, CUtensorMap *, CUtensorMapDataType, uint32_t, void *,               \
      const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,                     \
      CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,     \
      unsigned, CUstream, void **, void **)                                                       \
    X(cuGraphCreate, CUgraph *, unsigned)                                                         \
    X(cuGraphDestroy, CUgraph)                                                                    \
    X(cuGraphAddKernelNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,               \
      const CUDA_KERNEL_NODE_PARAMS *)                                                            \
    X(cuGraphAddDependencies_v2, CUgraph, const CUgraphNode *, const CUgraphNode *,               \
      const CUgraphEdgeData *, size_t)                                                            \
    X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                    \
    X(cuGraphExecDestroy, CUgraphExec)                                                            \
    X(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode,                                \
      const CUDA_KERNEL_NODE_PARAMS *)                                                            \
    X(cuGraphLaunch, CUgraphExec, CUstream)

#ifndef CUDA_VERSION
#define CONSTANT(name, value) name = value,
enum { DRIVER_CONSTANTS(CONSTANT) };
#define CU_STREAM_PER_THREAD ((CUstream)2)
#endif
