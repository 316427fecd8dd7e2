// The custom operator. Each of its nodes runs a kernel that this process has registered. It is
// `Kernel` to the CPU provider and `CudaKernel` to CUDA's, where a kernel only queues its work.
//
// The wheels ship no header, so this declares the little that it uses of the runtime's C API,
// under the real names. tests/cuda/test_headers.py compares that with the real header.
#include <stdlib.h>

#include "kernel.h"

#ifndef RUN_KERNEL  // scripts/test-sanitizer puts a guard in between
#define RUN_KERNEL(kernel, call) (kernel)(call)
#endif

enum { API_VERSION = 18, MAX_SCRATCH = 32 };

// OrtApi is a table of functions that only ever grows. These are places in it.
enum OrtApi {
    CreateStatus = 0,
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    GetTensorMutableData = 51,
    GetTensorElementType = 60,
    GetDimensionsCount = 61,
    GetDimensions = 62,
    GetTensorTypeAndShape = 65,
    CreateCpuMemoryInfo = 69,
    AllocatorAlloc = 75,
    AllocatorFree = 76,
    KernelInfoGetAttribute_int64 = 86,
    KernelContext_GetInputCount = 88,
    KernelContext_GetOutputCount = 89,
    KernelContext_GetInput = 90,
    KernelContext_GetOutput = 91,
    ReleaseStatus = 93,
    ReleaseTensorTypeAndShapeInfo = 99,
    ReleaseAllocator = 132,
    KernelInfoGetAttributeArray_int64 = 163,
    KernelContext_GetAllocator = 253,
    KernelContext_GetResource = 265,
    KernelContext_ParallelFor = 274,
};
enum { cuda_stream_t = 10000, cudnn_handle_t = 10001, cublas_handle_t = 10002 };  // resources
enum { ORT_INVALID_ARGUMENT = 2, OrtArenaAllocator = 1, OrtMemTypeDefault = 0 };
enum { ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0, INPUT_OUTPUT_VARIADIC = 2 };

typedef void *Status;  // NULL is success
typedef uintptr_t Word;
static void *const *api;
static void *domain, *host_memory;

// Every argument is an integer or a pointer, and so travels in a register. Unused ones are ignored.
#define ORT(name, ...) ORT_PADDED(name, __VA_ARGS__, 0, 0, 0, 0)
#define ORT_PADDED(name, a, b, c, d, e, ...)                                                  \
    ((Status(*)(Word, Word, Word, Word, Word))api[name])((Word)(a), (Word)(b), (Word)(c), \
                                                         (Word)(d), (Word)(e))
#define CHECK(call)                  \
    do {                             \
        Status failure = (call);     \
        if (failure) return failure; \
    } while (0)

static Status refusal(const char *problem) { return ORT(CreateStatus, ORT_INVALID_ARGUMENT, problem); }

// A node holds a random key and never an address, so no file can name a kernel.
typedef struct Entry {
    int64_t key;
    Kernel *kernel;
    void *const *helpers;
    int uses_cuda;
    const struct Entry *next;
} Entry;
static const Entry *_Atomic entries;

// One thread at a time.
EXPORT int register_kernel(int64_t key, Kernel *kernel, void *const *helpers, int uses_cuda) {
    Entry *entry = malloc(sizeof *entry);
    if (!entry) return 0;
    *entry = (Entry){key, kernel, helpers, uses_cuda, entries};
    entries = entry;
    return 1;
}

typedef struct {
    const Entry *entry;
    _Atomic uint64_t checked_outputs;  // a bit for each
    int64_t awaited;  // how many of the last inputs only have to be complete first
    int64_t arguments[];
} Node;

typedef struct {
    Call call;
    Node *node;
    void *context, *allocator, *scratch[MAX_SCRATCH];
    int scratch_count, has_workspace;
    Status failure;  // the first, from any thread
} Invocation;

static int succeeds(Invocation *run, Status status) {
    Status none = NULL;
    if (status && !__atomic_compare_exchange_n(&run->failure, &none, status, 0,
                                               __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        ORT(ReleaseStatus, status);
    return !status;
}

static Status describe(void *value, Tensor *x) {
    void *info;
    size_t rank = 0;
    CHECK(ORT(GetTensorTypeAndShape, value, &info));
    Status status = ORT(GetTensorElementType, info, &x->type);
    if (!status) status = ORT(GetDimensionsCount, info, &rank);
    if (!status && rank > MAX_RANK) status = refusal("A tensor has too many axes for a kernel.");
    if (!status) status = ORT(GetDimensions, info, x->shape, rank);
    ORT(ReleaseTensorTypeAndShapeInfo, info);
    CHECK(status);
    x->rank = (int)rank;
    x->size = 1;
    for (size_t axis = 0; axis < rank; axis++) x->size *= x->shape[axis];
    return ORT(GetTensorMutableData, value, &x->data);
}

// The runtime sees to the shape. The type never changes, and to ask for it in every run would cost
// a small model 4 % of its step.
static void *output(Call *call, int index, int type, int rank, const int64_t *shape) {
    static char nothing;  // an empty tensor has no address
    Invocation *run = (Invocation *)call;
    uint64_t bit = index < 64 ? (uint64_t)1 << index : 0;
    void *value = NULL;
    Tensor y = {.type = type};
    Status status = ORT(KernelContext_GetOutput, run->context, index, shape, rank, &value);
    if (!status && !value) status = refusal("A kernel's node lacks an output.");
    int is_checked = (run->node->checked_outputs & bit) != 0;
    if (!status)
        status = is_checked ? ORT(GetTensorMutableData, value, &y.data) : describe(value, &y);
    if (!status && y.type != type) status = refusal("A kernel's output has another type.");
    if (!succeeds(run, status)) return NULL;
    if (!is_checked) run->node->checked_outputs |= bit;
    return y.data ? y.data : &nothing;
}

// From the session's arena, whose pages are already mapped.
static int has_allocator(Invocation *run) {
    return run->allocator || succeeds(run, ORT(KernelContext_GetAllocator, run->context,
                                               host_memory, &run->allocator));
}

static void *allocate(Invocation *run, size_t bytes) {
    void *memory = NULL;
    return succeeds(run, ORT(AllocatorAlloc, run->allocator, MAX(bytes, 1), &memory)) ? memory
                                                                                      : NULL;
}

static void *scratch(Call *call, size_t bytes) {
    Invocation *run = (Invocation *)call;
    if (run->scratch_count == MAX_SCRATCH || !has_allocator(run)) return NULL;
    void *memory = allocate(run, bytes);
    if (memory) run->scratch[run->scratch_count++] = memory;
    return memory;
}

// On CUDA it is the node's last output, so the runtime knows which stream uses it, and until when.
// There is one for each call.
static void *workspace(Call *call, size_t bytes) {
    Invocation *run = (Invocation *)call;
    size_t outputs;
    if (run->has_workspace ||
        !succeeds(run, ORT(KernelContext_GetOutputCount, run->context, &outputs)))
        return NULL;
    run->has_workspace = 1;
    return output(call, outputs - 1, UINT8, SHAPE(bytes));
}

typedef struct {
    Invocation *run;
    Task *task;
    const void *state;
    size_t scratch_bytes;
} Tasks;

static void run_task(void *data, size_t index) {
    const Tasks *tasks = data;
    void *memory = NULL;
    if (tasks->scratch_bytes && !(memory = allocate(tasks->run, tasks->scratch_bytes))) return;
    tasks->task(tasks->state, (int64_t)index, memory);
    if (memory) succeeds(tasks->run, ORT(AllocatorFree, tasks->run->allocator, memory));
}

static int parallel(Call *call, int64_t count, Task *task, const void *state, size_t bytes) {
    Invocation *run = (Invocation *)call;
    Tasks tasks = {run, task, state, bytes};
    if (bytes && !has_allocator(run)) return 0;
    if (count == 1) run_task(&tasks, 0);
    if (count > 1)
        succeeds(run, ORT(KernelContext_ParallelFor, run->context, run_task, count, 0, &tasks));
    return !run->failure;
}

static Status run_node(Node *node, void *context, void *stream, void *cudnn, void *cublas) {
    const Entry *entry = node->entry;
    size_t count;
    CHECK(ORT(KernelContext_GetInputCount, context, &count));
    if ((uint64_t)node->awaited > count) return refusal("A kernel's node lacks an input.");
    count -= node->awaited;
    Tensor inputs[MAX(count, 1)];
    for (size_t i = 0; i < count; i++) {
        void *value = NULL;
        CHECK(ORT(KernelContext_GetInput, context, i, &value));
        CHECK(value ? describe(value, &inputs[i]) : refusal("A kernel's node lacks an input."));
    }
    Invocation run = {
        .call = {inputs, (const Arguments *)node->arguments, (int)count, entry->helpers, stream,
                 cudnn, cublas, output, entry->uses_cuda ? workspace : scratch, parallel},
        .node = node,
        .context = context,
    };
    const char *problem = RUN_KERNEL(entry->kernel, &run.call);
    if (entry->uses_cuda && !problem && !run.has_workspace) workspace(&run.call, 0);
    while (run.scratch_count)
        succeeds(&run, ORT(AllocatorFree, run.allocator, run.scratch[--run.scratch_count]));
    if (run.allocator) ORT(ReleaseAllocator, run.allocator);
    return run.failure ? run.failure : problem ? refusal(problem) : NULL;
}

static Status compute(void *node, void *context) {
    return run_node(node, context, NULL, NULL, NULL);
}

static Status compute_on_cuda(void *node, void *context) {
    void *stream, *cudnn, *cublas;
    CHECK(ORT(KernelContext_GetResource, context, /* version */ 1, cuda_stream_t, &stream));
    CHECK(ORT(KernelContext_GetResource, context, 1, cudnn_handle_t, &cudnn));
    CHECK(ORT(KernelContext_GetResource, context, 1, cublas_handle_t, &cublas));
    return run_node(node, context, stream, cudnn, cublas);
}

static Status create(const void *op, const void *unused, const void *info, void **state) {
    int64_t key;
    size_t count;
    CHECK(ORT(KernelInfoGetAttribute_int64, info, "key", &key));
    CHECK(ORT(KernelInfoGetAttributeArray_int64, info, "arguments", NULL, &count));
    const Entry *entry = entries;
    while (entry && entry->key != key) entry = entry->next;
    Node *node = entry ? malloc(sizeof *node + count * sizeof(int64_t)) : NULL;
    if (!node) return refusal("There is no such kernel in this process.");
    node->entry = entry, node->checked_outputs = 0;
    Status status =
        ORT(KernelInfoGetAttributeArray_int64, info, "arguments", node->arguments, &count);
    if (!status) status = ORT(KernelInfoGetAttribute_int64, info, "awaited", &node->awaited);
    if (status) free(node);
    else *state = node;
    return status;
}

static const char *name(const void *op) { return "Kernel"; }
static const char *on_cpu(const void *op) { return NULL; }
static const char *cuda_name(const void *op) { return "CudaKernel"; }
static const char *on_cuda(const void *op) { return "CUDAExecutionProvider"; }
static int zero(const void *op) { return 0; }
static int any_type(const void *op, size_t i) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
static int on_device(const void *op, size_t i) { return OrtMemTypeDefault; }
static int variadic(const void *op, size_t i) { return INPUT_OUTPUT_VARIADIC; }
static int one(const void *op) { return 1; }
static size_t one_formal(const void *op) { return 1; }

// As of API_VERSION. The functions that this operator leaves out have no type here.
typedef struct {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const void *op);
    const char *(*GetExecutionProviderType)(const void *op);
    int (*GetInputType)(const void *op, size_t index);
    size_t (*GetInputTypeCount)(const void *op);
    int (*GetOutputType)(const void *op, size_t index);
    size_t (*GetOutputTypeCount)(const void *op);
    void *KernelCompute;
    void (*KernelDestroy)(void *node);
    int (*GetInputCharacteristic)(const void *op, size_t index);
    int (*GetOutputCharacteristic)(const void *op, size_t index);
    int (*GetInputMemoryType)(const void *op, size_t index);
    int (*GetVariadicInputMinArity)(const void *op);
    int (*GetVariadicInputHomogeneity)(const void *op);
    int (*GetVariadicOutputMinArity)(const void *op);
    int (*GetVariadicOutputHomogeneity)(const void *op);
    void *(*CreateKernelV2)(const void *op, const void *api, const void *info, void **node);
    void *(*KernelComputeV2)(void *node, void *context);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
    void *GetMayInplace, *ReleaseMayInplace, *GetAliasMap, *ReleaseAliasMap;
} OrtCustomOp;

static OrtCustomOp cuda_op, kernel_op = {
    .version = API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = on_cpu,
    .GetInputType = any_type,
    .GetInputTypeCount = one_formal,
    .GetInputCharacteristic = variadic,
    .GetInputMemoryType = on_device,
    .GetVariadicInputMinArity = one,
    .GetVariadicInputHomogeneity = zero,
    .GetOutputType = any_type,  // the graph declares it
    .GetOutputTypeCount = one_formal,
    .GetOutputCharacteristic = variadic,
    .GetVariadicOutputMinArity = one,
    .GetVariadicOutputHomogeneity = zero,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = free,
};

typedef struct {
    void *const *(*GetApi)(uint32_t version);
    void *GetVersionString;
} OrtApiBase;

// Python holds its global lock during this call, so no two run at once.
EXPORT Status RegisterCustomOps(void *options, const OrtApiBase *base) {
    if (!domain) {
        api = base->GetApi(API_VERSION);
        CHECK(ORT(CreateCpuMemoryInfo, OrtArenaAllocator, OrtMemTypeDefault, &host_memory));
        CHECK(ORT(CreateCustomOpDomain, "ortgrad.kernels", &domain));
        CHECK(ORT(CustomOpDomain_Add, domain, &kernel_op));
        cuda_op = kernel_op;
        cuda_op.GetName = cuda_name, cuda_op.GetExecutionProviderType = on_cuda;
        cuda_op.KernelComputeV2 = compute_on_cuda;
        CHECK(ORT(CustomOpDomain_Add, domain, &cuda_op));
    }
    return ORT(AddCustomOpDomain, options, domain);
}
