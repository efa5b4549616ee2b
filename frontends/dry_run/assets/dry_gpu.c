/* The dry GPU: a mock CUDA device on which kernels do nothing. PyTorch's CUDA build runs its real
 * dispatch and its real caching allocator on it. Device memory is address space of the host, and
 * takes RAM only where the host writes to it. mock.py builds this file, and adds a stub that does
 * nothing for every other entry point.
 *
 * DRY_GPU_BYTES    the capacity, past which an allocation fails
 * DRY_GPU_SHOWN    the memory that the device reports, if that is not its capacity
 * DRY_GPU_NAME     its name
 * DRY_GPU_CC       its compute capability: 75 is a T4, 80 an A100, 90 an H100
 * DRY_GPU_COUNT    how many such devices there are
 * DRY_GPU_USERS    a file to which each process that allocates appends its id
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define SMALL_COPY (256 << 10) /* Small tensors keep their values, for code that reads them back. */
#define SLOTS (1 << 18)
#define ADDRESS_SPACE ((size_t)1 << 45)
#define PINNED_SPACE (ADDRESS_SPACE / 8)
#define MULTIPROCESSORS 108

static struct { char *at; size_t size; } live[SLOTS];
static size_t used, managed, pinned_used, next_offset;
static char *space, *pinned;
static pthread_once_t pinned_once = PTHREAD_ONCE_INIT;
static void *handle;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int last_error, current_device;

static size_t setting(const char *name, size_t otherwise) {
    const char *text = getenv(name);
    return text ? strtoull(text, 0, 10) : otherwise;
}

static size_t capacity(void) { return setting("DRY_GPU_BYTES", ADDRESS_SPACE / 8); }
static size_t shown(void) { return setting("DRY_GPU_SHOWN", capacity()); }
static int capability(void) { return setting("DRY_GPU_CC", 80); }

/* Of those that PyTorch is built for, the one whose code the device runs. CUB accepts no other. */
static int architecture(void) {
    static const int built[] = {120, 100, 90, 86, 80};
    for (int i = 0; i < sizeof built / sizeof *built; i++)
        if (built[i] <= capability()) return built[i];
    return 75;
}

/* ---- Memory ---- */

static char *reserve(size_t size) { /* Addresses rise, and are never used twice. */
    char *at = 0;
    size = (size + 2 * MIB - 1) & ~(2 * MIB - 1);
    pthread_mutex_lock(&lock);
    if (!space) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        char *start = mmap(0, ADDRESS_SPACE + 2 * MIB, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (start == MAP_FAILED) {
            perror("The dry GPU needs 32 TiB of address space (see ulimit -v and vm.overcommit_memory)");
            _exit(1);
        }
        madvise(start, ADDRESS_SPACE, MADV_NOHUGEPAGE);
        madvise(start, ADDRESS_SPACE, MADV_DONTDUMP);
        space = (char *)(((uintptr_t)start + 2 * MIB - 1) & ~(2 * MIB - 1));
    }
    if (size <= ADDRESS_SPACE - next_offset) {
        at = space + next_offset;
        next_offset += size;
    }
    pthread_mutex_unlock(&lock);
    return at;
}

static void reserve_pinned(void) { pinned = reserve(PINNED_SPACE); }

static void sign_in(void) {
    static pid_t signed_in;
    const char *path = getenv("DRY_GPU_USERS");
    FILE *users = path && signed_in != getpid() ? fopen(path, "a") : 0;
    if (users) {
        fprintf(users, "%d\n", signed_in = getpid());
        fclose(users);
    }
}

size_t dry_gpu_used(void) { return used; }
size_t dry_gpu_managed(void) { return managed; }

cudaError_t cudaMalloc(void **out, size_t size) {
    sign_in();
    if (used + size > capacity() || !(*out = reserve(size))) return last_error = cudaErrorMemoryAllocation;
    pthread_mutex_lock(&lock);
    int slot = 0;
    while (slot < SLOTS && live[slot].at) slot++;
    if (slot < SLOTS) {
        live[slot].at = *out;
        used += live[slot].size = size;
    }
    pthread_mutex_unlock(&lock);
    return slot < SLOTS ? 0 : (last_error = cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *at) {
    pthread_mutex_lock(&lock);
    for (int slot = 0; at && slot < SLOTS; slot++)
        if (live[slot].at == at) {
            used -= live[slot].size;
            madvise(at, live[slot].size, MADV_DONTNEED);
            live[slot].at = 0;
            break;
        }
    pthread_mutex_unlock(&lock);
    return 0;
}

cudaError_t cudaMallocAsync(void **out, size_t size, cudaStream_t s) { return cudaMalloc(out, size); }
cudaError_t cudaFreeAsync(void *at, cudaStream_t s) { return cudaFree(at); }

cudaError_t cudaMemGetInfo(size_t *free_, size_t *total) {
    *total = shown();
    *free_ = used < *total ? *total - used : 0;
    return 0;
}

/* Pinned memory is the host's, and managed memory moves there when the device is full. */
cudaError_t cudaMallocHost(void **out, size_t size) {
    pthread_once(&pinned_once, reserve_pinned);
    size_t offset = __sync_fetch_and_add(&pinned_used, (size + 4095) & ~(size_t)4095);
    if (!pinned || offset + size > PINNED_SPACE) return last_error = cudaErrorMemoryAllocation;
    *out = pinned + offset;
    return 0;
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) { return cudaMallocHost(out, size); }
cudaError_t cudaMallocManaged(void **out, size_t size, unsigned flags) { managed += size; *out = reserve(size); return 0; }

cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind kind) {
    int is_on_host = kind == cudaMemcpyHostToHost;
    if (n <= SMALL_COPY || is_on_host) memmove(to, from, n);
    return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind kind, cudaStream_t s) {
    return cudaMemcpy(to, from, n, kind);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t n, cudaStream_t s) {
    if (n <= SMALL_COPY) memset(to, value, n);
    return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *at) {
    memset(a, 0, sizeof *a);
    if (pinned && (size_t)((const char *)at - pinned) < PINNED_SPACE) a->type = cudaMemoryTypeHost;
    return 0;
}

/* The virtual memory that expandable segments use. A handle is its own size. */
CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t align, CUdeviceptr at, unsigned long long flags) {
    *out = (CUdeviceptr)reserve(size);
    return *out ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags o) {
    *size = 2 * MIB;
    return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *p, unsigned long long flags) {
    sign_in();
    if (used + size > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
    __sync_fetch_and_add(&used, *out = size);
    return 0;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle size) { __sync_fetch_and_sub(&used, size); return 0; }

/* ---- The device. But for its name, memory and capability, it has an A100's limits. ---- */

cudaError_t cudaGetDeviceCount(int *n) { *n = setting("DRY_GPU_COUNT", 1); return 0; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= setting("DRY_GPU_COUNT", 1)) return last_error = cudaErrorInvalidDevice;
    current_device = device;
    return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    const char *name = getenv("DRY_GPU_NAME");
    memset(p, 0, sizeof *p);
    snprintf(p->name, sizeof p->name, "%s", name ? name : "Dry GPU");
    p->totalGlobalMem = shown();
    p->major = capability() / 10;
    p->minor = capability() % 10;
    p->multiProcessorCount = MULTIPROCESSORS;
    p->warpSize = p->maxBlocksPerMultiProcessor = 32;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
    p->maxThreadsDim[2] = 64;
    p->maxThreadsPerMultiProcessor = 2048;
    p->maxGridSize[0] = INT32_MAX;
    p->maxGridSize[1] = p->maxGridSize[2] = 65535;
    p->sharedMemPerBlock = 49152;
    p->sharedMemPerBlockOptin = 166912;
    p->sharedMemPerMultiprocessor = 167936;
    p->regsPerBlock = p->regsPerMultiprocessor = 65536;
    p->l2CacheSize = 40 * MIB;
    p->unifiedAddressing = 1;
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = capability() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = capability() % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2048; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 166912; break;
    case cudaDevAttrClockRate: *value = 1410000; break;
    case cudaDevAttrMemoryClockRate: *value = 1593000; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
    default: *value = 0;
    }
    return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(value, (int)attribute, device);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetCount(int *n) { return (CUresult)cudaGetDeviceCount(n); }
CUresult cuDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)&handle; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }

/* ---- Errors ---- */

cudaError_t cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "dry GPU error"; return 0; }

const char *cudaGetErrorString(cudaError_t error) {
    static __thread char text[32];
    snprintf(text, sizeof text, "dry GPU error %d", error);
    return error == cudaErrorInvalidDevice ? "invalid device ordinal" : error ? text : "no error";
}

/* ---- Streams are never busy, and kernels are never launched. ---- */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned flags, int priority) { *s = malloc(64); return 0; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned flags) { *s = malloc(64); return 0; }
cudaError_t cudaStreamCreate(cudaStream_t *s) { *s = malloc(64); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned flags) { *e = (cudaEvent_t)&handle; return 0; }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = 1; return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) { *status = 0; return 0; }

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *n) {
    *status = 0;
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int threads, size_t shared, unsigned flags) {
    *n = 2;
    return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f) {
    memset(a, 0, sizeof *a);
    a->maxThreadsPerBlock = 1024;
    a->numRegs = 32;
    a->ptxVersion = a->binaryVersion = architecture();
    a->maxDynamicSharedSizeBytes = 49152;
    return 0;
}

void **__cudaRegisterFatBinary(void *code) { return &handle; }
unsigned __cudaPushCallConfiguration(void) { return 1; } /* Anything but 0 skips the launch. */

static int nothing(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = nothing;
    if (result) *result = cudaDriverEntryPointSuccess;
    return 0;
}

/* NVIDIA's own libraries, such as the compiler that PyTorch calls for a few kernels, ask for the
 * driver's private parts. They carry on without. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result) {
    *function = 0;
    if (result) *result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)&handle;
    return 0;
}

int cublasCreate_v2(void **out) { *out = malloc(8); return 0; }
int cublasLtCreate(void **out) { return cublasCreate_v2(out); }
int cusparseCreate(void **out) { return cublasCreate_v2(out); }

int cublasLtMatmulAlgoGetHeuristic(void *lt, void *op, void *a, void *b, void *c, void *d, void *preference, int wanted,
                                   void *results, int *found) {
    *found = 1;
    return 0;
}
