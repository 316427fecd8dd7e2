// Dividing a loop nest among blocks. loops.cuh runs it, and says what the plan's words mean.
//
// A block alone writes its part of each sum, so nothing is atomic and a run repeats bit for bit.
#include "launch.h"
#include "nest.h"

enum Helpers { LOOPS, ADD_PARTIALS };
enum {
    WARP = 32, MOST_THREADS = 256,
    PER_THREAD = 4,  // elements of a row
    BUSY_THREADS = 1 << 17,  // enough to fill a large GPU
    FEWEST_UNITS = 8,  // for a block that has a copy of the sums
    MOST_UNITS = 64,  // that a block adds to its copy of column sums, in plain float32
    MOST_PARTS = 65535,  // the height of a grid
};

static const Operand *first_sum(const Nest *nest) {
    for (int i = 0; i < nest->count; i++)
        if (nest->operands[i].kind != STORE) return nest->operands + i;
    return NULL;
}

// A second launch adds up the copies.
static const char *add_partials(Call *call, const Nest *nest, int64_t parts, int64_t size) {
    int64_t words[2 + 2 * nest->count], sums = 0;
    words[0] = parts, words[1] = size;
    for (const Operand *y = nest->operands; y < nest->operands + nest->count; y++)
        if (y->kind != STORE)
            words[2 + 2 * sums] = (int64_t)y->partials, words[3 + 2 * sums++] = (int64_t)y->data;
    return launch(call, ADD_PARTIALS, CEIL_DIV(size, WARP), sums, MOST_THREADS, words);
}

// All sums of one nest are over the same axes.
EXPORT const char *loops(Call *call) {
    const Arguments *args = call->arguments;
    int count = operand_count(call), rank = args->loops - args->row_loops;
    Operand operands[count];
    int64_t steps[count], blocks = 1, units = 1, owned = 0, parts = 1;
    Nest nest;
    PASS_ON(read_nest(call, operands, steps, &nest));
    const Operand *sum = first_sum(&nest);
    int sums_columns = sum && steps[sum - operands], owns_pieces = !sum || sums_columns,
        threads = WARP;
    while (threads < MOST_THREADS && threads * (sums_columns ? 2 : 1) < nest.length) threads *= 2;
    int64_t piece = nest.has_whole_rows ? nest.length : threads * (sums_columns ? 1 : PER_THREAD);
    int64_t pieces = nest.has_whole_rows ? 1 : CEIL_DIV(nest.length, piece);
    for (int loop = 0; loop < nest.rank; loop++) {
        if (!sum || sum->stride[loop]) owned |= 1 << loop;
        *(owned >> loop & 1 ? &blocks : &units) *= nest.extent[loop];
    }
    *(owns_pieces ? &blocks : &units) *= pieces;

    if (sum && blocks)
        parts = MIN(CEIL_DIV(BUSY_THREADS, blocks * threads), CEIL_DIV(units, FEWEST_UNITS));
    if (sums_columns && blocks) parts = MAX(parts, MIN(CEIL_DIV(units, MOST_UNITS), MOST_PARTS));
    float *partials = NULL;
    if (parts > 1) TRY(partials = call->scratch(call, 4 * parts * sum->size * args->output_count));
    int64_t words[7 + rank + count * (3 + rank)], *word = words;
    *word++ = nest.length, *word++ = piece, *word++ = pieces, *word++ = units;
    *word++ = owned, *word++ = owns_pieces,
    *word++ = sum && sum->size ? nest.elements / sum->size : 0;
    for (int loop = 0; loop < rank; loop++) *word++ = loop < nest.rank ? nest.extent[loop] : 1;
    for (Operand *x = operands; x < operands + count; x++) {
        if (x->kind != STORE && partials) x->partials = partials, partials += parts * x->size;
        *word++ = (int64_t)(x->partials ? x->partials : x->data);
        *word++ = x->partials ? 4 * x->size : 0, *word++ = steps[x - operands];
        for (int loop = 0; loop < rank; loop++) *word++ = loop < nest.rank ? x->stride[loop] : 0;
    }
    PASS_ON(launch(call, LOOPS, blocks, parts, threads, words));
    return parts == 1 ? NULL : add_partials(call, &nest, parts, sum->size);
}
