// A convolution and its two gradients, by cuDNN's own kernels, with the provider's handle.
//
// The three have the same calls, each on two operands and a result: (x, w, y), (w, dy, dx) and
// (x, dy, dw). The wheels ship no header, so this declares the little that it uses.
#include <string.h>

#include "kernel.h"

struct Arguments {
    int64_t direction, allows_tf32, groups, axes, kernel[3], strides[3], dilations[3], pads[3];
};

// cuDNN's functions. "Direction" stands for Forward, BackwardData or BackwardFilter.
enum Helpers {
    CreateTensorDescriptor, CreateFilterDescriptor, CreateConvolutionDescriptor,
    DestroyTensorDescriptor, DestroyFilterDescriptor, DestroyConvolutionDescriptor,
    SetTensorNdDescriptor, SetFilterNdDescriptor, SetConvolutionNdDescriptor,
    SetConvolutionGroupCount, SetConvolutionMathType,
    GetConvolutionDirectionAlgorithm_v7, GetConvolutionDirectionWorkspaceSize, ConvolutionDirection,
};
enum { CUDNN_FLOAT = 0, CUDNN_HALF = 2, CUDNN_BFLOAT = 9, NCHW = 0, CROSS_CORRELATION = 1 };
enum { DEFAULT_MATH, TENSOR_MATH, CONVERTING_MATH, FMA_MATH };  // the default allows TF32
enum { MOST_ALGORITHMS = 16, MOST_WORKSPACE = 1 << 30, REMEMBERED = 256 };

typedef struct {
    int algorithm, status;
    float time;
    size_t memory;
    int determinism, math, reserved[3];
} Performance;

#define CUDNN(function, types, ...) \
    REQUIRE(!((int(*) types)call->helpers[function])(__VA_ARGS__), "cuDNN refused a convolution")
#define P void *

enum { Forward, BackwardData, BackwardFilter };  // the directions
enum { X, W, Y };
static const int ROLES[3][3] = {{X, W, Y}, {W, Y, X}, {X, Y, W}};

// A signal is an image of one row. All that decides the algorithm is here.
typedef struct {
    void *handle;
    int direction, type, math, groups, axes;
    int strides[3], dilations[3], pads[3], shapes[3][5];
} Layer;

typedef struct {
    Layer layer;
    int algorithm, math;
    size_t workspace;
} Choice;

static const char *describe(Call *call, const Layer *l, void **descriptors) {
    for (int role = X; role <= Y; role++) {
        const int *shape = l->shapes[role];
        int strides[5], rank = l->axes + 2;
        for (int axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--])
            strides[axis] = stride;
        CUDNN(role == W ? CreateFilterDescriptor : CreateTensorDescriptor, (P *),
              descriptors + role);
        if (role == W)
            CUDNN(SetFilterNdDescriptor, (P, int, int, int, const int *), descriptors[W], l->type,
                  NCHW, rank, shape);
        else
            CUDNN(SetTensorNdDescriptor, (P, int, int, const int *, int *), descriptors[role],
                  l->type, rank, shape, strides);
    }
    CUDNN(CreateConvolutionDescriptor, (P *), descriptors + 3);
    CUDNN(SetConvolutionNdDescriptor, (P, int, const int *, const int *, const int *, int, int),
          descriptors[3], l->axes, l->pads, l->strides, l->dilations, CROSS_CORRELATION,
          /* sums in */ CUDNN_FLOAT);
    CUDNN(SetConvolutionGroupCount, (P, int), descriptors[3], l->groups);
    CUDNN(SetConvolutionMathType, (P, int), descriptors[3], l->math);
    return NULL;
}

// Takes the first algorithm in cuDNN's ranking that keeps the precision and fits the workspace.
static const char *find_algorithm(Call *call, const Layer *l, void *a, void *b, void *window,
                                  void *c, Choice *choice) {
    Performance ranked[MOST_ALGORITHMS];
    int count = 0;
    CUDNN(GetConvolutionDirectionAlgorithm_v7, (P, P, P, P, P, int, int *, P), l->handle, a, b,
          window, c, MOST_ALGORITHMS, &count, ranked);
    for (const Performance *p = ranked; p < ranked + count; p++) {
        if (p->status || p->memory > MOST_WORKSPACE || p->math == CONVERTING_MATH) continue;
        Choice found = {*l, p->algorithm, l->math == FMA_MATH ? FMA_MATH : p->math};
        CUDNN(SetConvolutionMathType, (P, int), window, found.math);
        int (*measure)(P, P, P, P, P, int, size_t *) =
            call->helpers[GetConvolutionDirectionWorkspaceSize];
        if (!measure(l->handle, a, b, window, c, found.algorithm, &found.workspace))
            return *choice = found, NULL;
    }
    return "cuDNN has no algorithm for a convolution. bf16 needs a GPU of compute capability 8.0";
}

static const char *run(Call *call, const Layer *l, void **descriptors, void *result) {
    static _Thread_local Choice remembered[REMEMBERED];
    uint32_t hash = 0;
    for (size_t i = 0; i < sizeof *l; i++) hash = hash * 31 + ((const uint8_t *)l)[i];
    Choice *choice = remembered + hash % REMEMBERED;
    PASS_ON(describe(call, l, descriptors));
    const int *roles = ROLES[l->direction];
    void *a = descriptors[roles[0]], *b = descriptors[roles[1]], *c = descriptors[roles[2]],
         *workspace;
    if (memcmp(&choice->layer, l, sizeof *l))
        PASS_ON(find_algorithm(call, l, a, b, descriptors[3], c, choice));
    CUDNN(SetConvolutionMathType, (P, int), descriptors[3], choice->math);
    TRY(workspace = call->scratch(call, choice->workspace));
    float one = 1, zero = 0;
    CUDNN(ConvolutionDirection, (P, float *, P, P, P, P, P, int, P, size_t, float *, P, P),
          l->handle, &one, a, call->inputs[0].data, b, call->inputs[1].data, descriptors[3],
          choice->algorithm, choice->workspace ? workspace : NULL, choice->workspace, &zero, c,
          result);
    return NULL;
}

// Completes `shapes`. For the input's gradient, a third input without elements has its sizes.
static const char *read_shapes(Call *call, int64_t shapes[3][5]) {
    static const char MISFIT[] = "the input, filter and output of a convolution do not fit";
    const Arguments *a = call->arguments;
    const int64_t axes = a->axes, *kernel = a->kernel, direction = a->direction;
    const Tensor *in = call->inputs;
    for (int i = 0; i < call->input_count; i++) {
        REQUIRE(in[i].rank == axes + 2 && (i == 2 || in[i].type == in->type), MISFIT);
        memcpy(shapes[ROLES[direction][i]], in[i].shape, in[i].rank * sizeof(int64_t));
    }
    int64_t *x = shapes[X], *w = shapes[W], *y = shapes[Y];
    if (direction == Forward) y[0] = x[0], y[1] = w[0];
    if (direction == BackwardData) x[0] = y[0], x[1] = w[1] * a->groups;
    if (direction == BackwardFilter)
        w[0] = y[1], w[1] = x[1] / a->groups, memcpy(w + 2, kernel, axes * sizeof *w);
    REQUIRE(x[0] == y[0] && w[0] == y[1] && x[1] == w[1] * a->groups, MISFIT);
    for (int i = 0; i < axes; i++) {
        int64_t last = x[2 + i] + 2 * a->pads[i] - (kernel[i] - 1) * a->dilations[i] - 1;
        if (direction == Forward) y[2 + i] = last / a->strides[i] + 1;
        REQUIRE(last >= 0 && w[2 + i] == kernel[i] && y[2 + i] == last / a->strides[i] + 1, MISFIT);
    }
    return NULL;
}

EXPORT const char *convolution(Call *call) {
    const Arguments *a = call->arguments;
    int64_t axes = a->axes, shapes[3][5];
    PASS_ON(read_shapes(call, shapes));
    int type = call->inputs->type, added = axes == 1;
    Layer l;
    memset(&l, 0, sizeof l);  // its padding too, since it is compared whole
    l.handle = call->cudnn, l.direction = a->direction, l.groups = a->groups, l.axes = axes + added;
    l.type = type == HALF ? CUDNN_HALF : type == BFLOAT ? CUDNN_BFLOAT : CUDNN_FLOAT;
    l.math = type != FLOAT ? TENSOR_MATH : a->allows_tf32 ? DEFAULT_MATH : FMA_MATH;
    l.strides[0] = l.dilations[0] = 1;
    for (int i = 0; i < axes; i++) {
        l.strides[i + added] = a->strides[i], l.dilations[i + added] = a->dilations[i];
        l.pads[i + added] = a->pads[i];
    }
    for (int role = X; role <= Y; role++) {
        int64_t size = 1;
        l.shapes[role][2] = 1;
        for (int i = 0; i < axes + 2; i++)
            size *= shapes[role][i], l.shapes[role][i + (i > 1) * added] = shapes[role][i];
        REQUIRE(size > 0 && size <= INT32_MAX,
                "cuDNN takes no tensor that is empty, or has 2^31 elements");
    }
    void *result, *descriptors[4] = {0};
    TRY(result = call->output(call, 0, type, axes + 2, shapes[ROLES[l.direction][2]]));
    const char *problem = run(call, &l, descriptors, result);
    const int destroy[] = {DestroyTensorDescriptor, DestroyFilterDescriptor,
                           DestroyTensorDescriptor, DestroyConvolutionDescriptor};
    for (int i = 0; i < 4; i++)
        if (descriptors[i]) ((int (*)(P))call->helpers[destroy[i]])(descriptors[i]);
    return problem;
}
