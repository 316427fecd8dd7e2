// Where the windows of a convolution or a pool lie, over images [batch, height, width, channels].
//
// Whatever a window reaches outside the image is padding, so no choice of sizes leads outside a
// tensor.
#pragma once
#include "matmul.h"

typedef struct {
    int64_t kernel[2], strides[2], dilations[2], before[2], after[2];
} Window;

typedef struct {
    float *data;
    int64_t batch, sizes[2], channels;
} Images;

// Along one axis, output i lies at first + i * step.
// Its tap t reads i * stride + offset + t * gap.
typedef struct {
    int64_t count, first, step, stride, offset, gap, taps;
} Axis;

// One pass of a filter: a convolution, or one phase of its input's gradient.
typedef struct {
    Images from, to;
    Axis axes[2];
    int64_t pixels, taps;
} Pass;

typedef struct {
    int64_t image, at[2];
} Pixel;

static inline int read_images(const Tensor *x, Images *images) {
    if (!has_shape(x, FLOAT, SHAPE(-1, -1, -1, -1))) return 0;
    *images = (Images){x->data, x->shape[0], {x->shape[1], x->shape[2]}, x->shape[3]};
    return 1;
}

static inline int output_images(Call *call, Images *y) {
    y->data = call->output(call, 0, FLOAT, SHAPE(y->batch, y->sizes[0], y->sizes[1], y->channels));
    return y->data != NULL;
}

// Sets the sizes of `y` to the numbers of windows over `x`.
static inline const char *count_windows(const Window *w, const Images *x, Images *y) {
    for (int i = 0; i < 2; i++) {
        int64_t last =
            x->sizes[i] + w->before[i] + w->after[i] - (w->kernel[i] - 1) * w->dilations[i] - 1;
        REQUIRE(last >= 0, "the input is smaller than the window of a convolution or a pool");
        y->sizes[i] = last / w->strides[i] + 1;
    }
    return NULL;
}

// Sets the sizes of `x` to the two that a tensor holds.
static inline int read_sizes(const Tensor *sizes, Images *x) {
    if (!has_shape(sizes, INT64, SHAPE(2))) return 0;
    __builtin_memcpy(x->sizes, sizes->data, sizeof x->sizes);
    return x->sizes[0] >= 0 && x->sizes[1] >= 0;
}

static inline Pass pass_of(Images from, Images to, const Axis axes[2]) {
    int64_t pixels = to.batch * axes[0].count * axes[1].count;
    return (Pass){from, to, {axes[0], axes[1]}, pixels, axes[0].taps * axes[1].taps};
}

static inline Pass forward_pass(const Window *w, Images x, Images y) {
    Axis axes[2];
    for (int i = 0; i < 2; i++)
        axes[i] =
            (Axis){y.sizes[i], 0, 1, w->strides[i], -w->before[i], w->dilations[i], w->kernel[i]};
    return pass_of(x, y, axes);
}

INLINE Pixel pixel_of(const Pass *s, int64_t index) {
    int64_t row = index / s->axes[1].count;
    return (Pixel){row / s->axes[0].count, {row % s->axes[0].count, index % s->axes[1].count}};
}

INLINE void advance(const Pass *s, Pixel *p) {
    if (++p->at[1] < s->axes[1].count) return;
    p->at[1] = 0;
    if (++p->at[0] == s->axes[0].count) p->at[0] = 0, p->image++;
}

// Where a pixel's channels begin, or -1 if it is padding.
INLINE int64_t offset_in(const Images *x, int64_t image, int64_t row, int64_t column) {
    int is_inside =
        (uint64_t)row < (uint64_t)x->sizes[0] && (uint64_t)column < (uint64_t)x->sizes[1];
    return is_inside ? ((image * x->sizes[0] + row) * x->sizes[1] + column) * x->channels : -1;
}

INLINE int64_t tap_offset(const Pass *s, Pixel p, int64_t i, int64_t j) {
    const Axis *a = s->axes;
    return offset_in(&s->from, p.image, p.at[0] * a[0].stride + a[0].offset + i * a[0].gap,
                     p.at[1] * a[1].stride + a[1].offset + j * a[1].gap);
}

INLINE float *output_at(const Pass *s, Pixel p) {
    const Axis *a = s->axes;
    return s->to.data + offset_in(&s->to, p.image, a[0].first + p.at[0] * a[0].step,
                                  a[1].first + p.at[1] * a[1].step);
}
