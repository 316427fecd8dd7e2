// A convolution whose groups are single channels, or so narrow that a vector holds whole ones.
// Vectors run along all channels. GROUP is how many channels each group reads and writes.
#ifndef GROUP
#define GROUP 1
#endif
#include "convolution.h"

_Static_assert(LANES % GROUP == 0, "a vector must hold whole groups");

enum {
    TASK_SIZE = 1 << 15,  // outputs
    AHEAD = 512,  // floats. The processor does not foresee these accesses
};

typedef struct {
    const Pass *pass;
    const Filter *filter;
    int64_t parts;
} Job;

// Neighbours in a row, which have the same taps inside the image. All steps are in floats.
typedef struct {
    const float *x;  // at the first such tap
    float *y;
    int64_t first_tap, rows, columns, taps_across;
    int64_t x_down, x_across, x_next, y_next;
} Span;

#define EACH_TAP(span, tap, x, c)                                     \
    for (int64_t i = 0, tap = (span).first_tap; i < (span).rows;      \
         i++, tap += (span).taps_across - (span).columns)             \
        for (const float *x = (span).x + i * (span).x_down + c,       \
                         *end = x + (span).columns * (span).x_across; \
             x < end; x += (span).x_across, tap++)

INLINE void prefetch_span(Span span, int pixels, int64_t c) {
    UNROLLED for (int n = 0; n < pixels; n++) {
        const float *x =
            span.x + (span.rows - 1) * span.x_down + (n + pixels) * span.x_next + c + AHEAD;
        __builtin_prefetch(x), __builtin_prefetch(x + span.x_across);
        __builtin_prefetch(span.y + (n + 3 * pixels) * span.y_next + c);
    }
}

// In each lane, input channel `in` of that lane's group.
INLINE floats of_group(floats x, int in) {
    ints from;
    UNROLLED EACH_LANE(i) from[i] = i / GROUP * GROUP + in;
    return GROUP == 1 ? x : v_permute(x, from);
}

INLINE void convolve_vector(Span span, int pixels, const float *w, int64_t c, int lanes) {
    floats sums[4] = {0}, xs[4];
    EACH_TAP(span, tap, x, c) {
        UNROLLED for (int n = 0; n < pixels; n++) xs[n] = load_some(x + n * span.x_next, lanes);
        UNROLLED for (int in = 0; in < GROUP; in++) {
            floats weight = load(w + (tap * GROUP + in) * PANEL);
            UNROLLED for (int n = 0; n < pixels; n++)
                sums[n] = v_fma(of_group(xs[n], in), weight, sums[n]);
        }
    }
    UNROLLED for (int n = 0; n < pixels; n++)
        store_some(span.y + n * span.y_next + c, sums[n], lanes);
}

INLINE void correlate_vector(Span span, int pixels, float *sums, int64_t c, int lanes) {
    floats dy[4], xs[4];
    UNROLLED for (int n = 0; n < pixels; n++)
        dy[n] = load_some(span.y + n * span.y_next + c, lanes);
    EACH_TAP(span, tap, x, c) {
        UNROLLED for (int n = 0; n < pixels; n++) xs[n] = load_some(x + n * span.x_next, lanes);
        UNROLLED for (int in = 0; in < GROUP; in++) {
            float *at = sums + (tap * GROUP + in) * PANEL;
            floats sum = splat(0);
            UNROLLED for (int n = 0; n < pixels; n++)
                sum = v_fma(of_group(xs[n], in), dy[n], sum);
            store(at, load(at) + sum);
        }
    }
}

INLINE void each_vector(Span span, int pixels, const Filter *f, int is_gradient) {
    WITH_LANES(c, f->c_out, {
        prefetch_span(span, pixels, c);
        if (is_gradient) correlate_vector(span, pixels, filter_at(f, 0, 0, c), c, lanes);
        else convolve_vector(span, pixels, filter_at(f, 0, 0, c), c, lanes);
    })
}

// How many taps of output `at` lie inside an axis of `size`, and which is the first.
INLINE int64_t taps_inside(const Axis *a, int64_t at, int64_t size, int64_t *first) {
    int64_t start = at * a->stride + a->offset, end = a->taps;
    for (*first = 0; *first < end && start + *first * a->gap < 0;) ++*first;
    while (end > *first && start + (end - 1) * a->gap >= size) end--;
    return end - *first;
}

INLINE void each_span(const Job *job, int64_t part, Filter f, int is_gradient) {
    const Pass s = *job->pass;
    const Axis down = s.axes[0], across = s.axes[1];
    int64_t rows = s.to.batch * down.count, channels = f.c_out, width = s.from.sizes[1];
    int64_t top, left;
    Span span = {.taps_across = across.taps, down.gap * width * channels, across.gap * channels,
                 across.stride * channels, across.step * channels};
    for (int64_t row = rows * part / job->parts; row < rows * (part + 1) / job->parts; row++) {
        Pixel p = {row / down.count, {row % down.count}};
        span.rows = taps_inside(&down, p.at[0], s.from.sizes[0], &top);
        while (p.at[1] < across.count) {
            span.columns = taps_inside(&across, p.at[1], width, &left);
            span.x = s.from.data + tap_offset(&s, p, top, left), span.y = output_at(&s, p);
            span.first_tap = top * across.taps + left;
            int64_t last = p.at[1] + 3;
            int64_t reach = last * across.stride + across.offset + (across.taps - 1) * across.gap;
            int are_four_inside = !left && last < across.count && reach < width;
            if (are_four_inside) each_vector(span, 4, &f, is_gradient), p.at[1] += 4;
            else each_vector(span, 1, &f, is_gradient), p.at[1]++;
        }
    }
}

static void convolve_part(const void *state, int64_t part, void *unused) {
    const Job *job = state;
    each_span(job, part, *job->filter, 0);
}

static void correlate_part(const void *state, int64_t part, void *unused) {
    const Job *job = state;
    Filter sums = *job->filter;
    sums.data = __builtin_memset(sums.data + part * filter_size(&sums), 0, filter_size(&sums) * 4);
    each_span(job, part, sums, 1);
}

static const char *run_pass(Call *call, const Pass *s, const Filter *f) {
    Job job = {s, f, CEIL_DIV(s->pixels * f->c_out, TASK_SIZE)};
    TRY(call->parallel(call, job.parts, convolve_part, &job, 0));
    return NULL;
}

static const char *correlate(Call *call, const Pass *s, Filter *sums, int64_t *parts) {
    TRY(make_sums(call, sums, s->pixels * sums->c_out / TASK_SIZE, 1, parts));
    TRY(call->parallel(call, *parts, correlate_part, &(Job){s, sums, *parts}, 0));
    return NULL;
}
