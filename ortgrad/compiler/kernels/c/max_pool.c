// MaxPool, which notes in a byte which tap each result came from. The first of equals wins, and a
// NaN beats all. A window has at most 255 taps.
#include "window.h"

struct Arguments { Window window; };

enum { NO_TAP = 255 };  // the window holds nothing but padding

typedef struct {
    Pass pass;
    uint8_t *choices;
} Pool;

static void pool_row(const void *state, int64_t row, void *unused) {
    const Pool *pool = state;
    const Pass s = pool->pass;
    int64_t count = s.axes[1].count, channels = s.to.channels;
    Pixel p = pixel_of(&s, row * count);
    for (int64_t at = row * count * channels; count--; at += channels, advance(&s, &p))
        EACH_VECTOR(c, channels) {
            int lanes = MIN(channels - c, LANES), tap = 0;
            floats best = splat(-__FLT_MAX__);
            ints choice = splat_int(NO_TAP);
            for (int64_t i = 0; i < s.axes[0].taps; i++)
                for (int64_t j = 0; j < s.axes[1].taps; j++, tap++) {
                    int64_t offset = tap_offset(&s, p, i, j);
                    if (offset < 0) continue;
                    floats x = load_some(s.from.data + offset + c, lanes);
                    bools wins = (x > best) | (x != x) | (choice == NO_TAP);
                    best = v_select(wins, x, best);
                    choice = v_select_int(wins, splat_int(tap), choice);
                }
            store_some(s.to.data + at + c, best, lanes);
            store_bytes((int8_t *)pool->choices + at + c, choice, lanes);
        }
}

// From x: y and the choices.
EXPORT const char *max_pool(Call *call) {
    const Window *window = &call->arguments->window;
    Images x, y;
    REQUIRE(read_images(call->inputs, &x), "the input of a pool is no batch of images");
    y = x;
    PASS_ON(count_windows(window, &x, &y));
    TRY(output_images(call, &y));
    Pool pool = {forward_pass(window, x, y)};
    TRY(pool.choices =
            call->output(call, 1, UINT8, SHAPE(y.batch, y.sizes[0], y.sizes[1], y.channels)));
    TRY(call->parallel(call, y.batch * y.sizes[0], pool_row, &pool, 0));
    return NULL;
}

// A task has one row of dx, and looks for the windows that cover it.
static void unpool_row(const void *state, int64_t index, void *unused) {
    const Pool *pool = state;
    const Pass s = pool->pass;
    const Axis *down = s.axes;
    int64_t channels = s.to.channels, length = s.from.sizes[1] * channels;
    __builtin_memset(s.from.data + index * length, 0, length * 4);
    for (int64_t i = 0; i < down->taps; i++) {
        int64_t start = index % s.from.sizes[0] - down->offset - i * down->gap;
        if (start < 0 || start % down->stride || start / down->stride >= down->count) continue;
        for (Pixel p = {index / s.from.sizes[0], {start / down->stride}}; p.at[1] < s.axes[1].count;
             p.at[1]++) {
            int64_t at = output_at(&s, p) - s.to.data;
            EACH_VECTOR(c, channels) {
                int lanes = MIN(channels - c, LANES);
                floats dy = load_some(s.to.data + at + c, lanes);
                ints choice = load_bytes((int8_t *)pool->choices + at + c, lanes) & 255;
                for (int64_t j = 0; j < s.axes[1].taps; j++) {
                    int64_t offset = tap_offset(&s, p, i, j);
                    if (offset < 0) continue;
                    float *dx = s.from.data + offset + c;
                    bools is_chosen = choice == (int32_t)(i * s.axes[1].taps + j);
                    store_some(dx, load_some(dx, lanes) + v_select(is_chosen, dy, splat(0)), lanes);
                }
            }
        }
    }
}

// From dy, the choices, and the input's height and width.
EXPORT const char *max_pool_gradient(Call *call) {
    const Tensor *in = call->inputs;
    Images dx, dy;
    REQUIRE(read_images(in, &dy) && has_shape(in + 1, UINT8, in->rank, in->shape),
            "the gradient of a pool does not fit its out");
    dx = dy;
    REQUIRE(read_sizes(in + 2, &dx), "a pool has a negative size");
    TRY(output_images(call, &dx));
    Pool pool = {forward_pass(&call->arguments->window, dx, dy), in[1].data};
    TRY(call->parallel(call, dx.batch * dx.sizes[0], unpool_row, &pool, 0));
    return NULL;
}
