// Dividing a loop nest among threads. loops.h says how, and loops.cuh runs it.
#include <string.h>

#include "launch.h"
#include "loops.h"
#include "nest.h"

enum Helpers { LOOPS, NARROW_LOOPS, ADD_COPIES };
enum {
    WARP = 32, THREADS = 256, VECTOR_BYTES = 16,
    BUSY_THREADS = 1 << 18,  // enough to fill a large GPU
    STRETCH = 64,  // threads that should read adjacent memory
    // Turns of a thread. They repay the columns that it keeps, or the adding up of its sums. A sum
    // in plain float32 keeps its digits only while it is short.
    FEWEST_TURNS_WITH_COLUMNS = 4, MOST_TURNS = 16,
    FEWEST_TURNS_WITH_SUMS = 8, MOST_TURNS_WITH_SUMS = 64,
};

typedef struct {
    Grid grid;
    int64_t extent[1 + MAX_RANK];  // of each loop, in slots
    int64_t width, threads, blocks, copies;  // `width` elements make a vector
} Work;

static int64_t power_of_two(int64_t least, int64_t most) {
    int64_t power = 1;
    while (power < least && 2 * power <= most) power *= 2;
    return power;
}

static int64_t stride_of(const Nest *nest, int operand, int loop, int64_t width) {
    const Operand *x = nest->operands + operand;
    return loop ? x->stride[nest->rank - loop] : nest->steps[operand] * x->bytes * width;
}

// All sums of one nest are over the same axes, so one stands for all. Without any, this is -1.
static int first_sum(const Nest *nest) {
    for (int i = 0; i < nest->count; i++)
        if (nest->operands[i].kind != STORE) return i;
    return -1;
}

// Whether the vectors of the wide kernel are whole and aligned, and none is broadcast after all.
static int has_vectors(const Arguments *args, const Nest *nest) {
    for (int i = 0; i < nest->count; i++) {
        const Operand *x = nest->operands + i;
        if (!args->views[i].runs_along_row || x->kind != STORE) continue;
        int64_t bits = (int64_t)x->data;
        for (int loop = 0; loop < nest->rank; loop++) bits |= x->stride[loop];
        if (!nest->steps[i] || bits % MIN(args->tiling.width * x->bytes, VECTOR_BYTES)) return 0;
    }
    return nest->length % args->tiling.width == 0;
}

static int64_t lanes_for(const Nest *nest, int64_t width, int sums_columns) {
    int64_t vectors = nest->length / width, lanes = power_of_two(vectors, WARP);
    if (nest->has_whole_rows) return MAX(lanes, power_of_two(vectors / 4, THREADS));
    if (!sums_columns) return 1;
    while (vectors % lanes && lanes * width > STRETCH) lanes /= 2;  // fewer are then idle
    return lanes;
}

// Walks the loop that allows the most turns, of those in `walkable`.
static void choose_walk(Work *work, int64_t walkable, int64_t fewest, int64_t most) {
    Grid *grid = &work->grid;
    int64_t inner = grid->lanes, turns = 1;
    for (int loop = 0; loop < grid->rank; loop++) {
        inner *= work->extent[loop];
        int64_t allowed = MIN(work->extent[loop], inner / STRETCH);
        if (walkable >> loop & 1 && allowed > turns) grid->walked = loop, turns = allowed;
    }
    if (turns == 1) return;
    turns = MIN(turns, MIN(MAX(inner / BUSY_THREADS, fewest), most));
    int64_t extent = work->extent[grid->walked], walkers = CEIL_DIV(extent, turns);
    if (!grid->walked) walkers = MIN(CEIL_DIV(walkers, STRETCH) * STRETCH, extent);
    grid->turns = extent / walkers, grid->longer_walks = extent % walkers;
    work->extent[grid->walked] = walkers;
}

static Work divide_work(const Arguments *args, const Nest *nest, int is_wide) {
    Work work = {.grid = {nest->length, 1 + nest->rank, .turns = 1, .kept_slots = 1,
                          .summed_slots = 1},
                 .width = is_wide ? args->tiling.width : 1};
    Grid *grid = &work.grid;
    int sum = first_sum(nest), sums_columns = sum >= 0 && args->views[sum].runs_along_row;
    int holds_rows = is_wide && args->tiling.lanes;
    grid->lanes = holds_rows ? args->tiling.lanes : lanes_for(nest, work.width, sums_columns);
    work.extent[0] = nest->has_whole_rows ? 1 : CEIL_DIV(nest->length / work.width, grid->lanes);
    grid->kept = sums_columns;
    for (int loop = 1; loop < grid->rank; loop++) {
        work.extent[loop] = nest->extent[nest->rank - loop];
        if (sum >= 0 && stride_of(nest, sum, loop, 1)) grid->kept |= 1 << loop;
    }

    int64_t walkable = ~(grid->kept | nest->has_whole_rows | args->tiling.keeps_columns);
    if (sum >= 0) choose_walk(&work, walkable, FEWEST_TURNS_WITH_SUMS, MOST_TURNS_WITH_SUMS);
    else if (args->tiling.keeps_columns)
        choose_walk(&work, walkable, FEWEST_TURNS_WITH_COLUMNS, MOST_TURNS);
    else choose_walk(&work, walkable, 1, MOST_TURNS);
    for (int loop = 0; loop < grid->rank; loop++) {
        if (!work.extent[loop])  // a sum of no terms must still be written
            work.extent[loop] = !(grid->kept >> loop & 1), grid->turns = grid->longer_walks = 0;
        *(grid->kept >> loop & 1 ? &grid->kept_slots : &grid->summed_slots) *= work.extent[loop];
    }

    // The columns of a row that is passed over several times are summed in memory, by each slot.
    int sums_in_memory = sums_columns && nest->has_whole_rows && !holds_rows;
    int64_t slots = power_of_two(THREADS, THREADS / grid->lanes);
    grid->sharing = sum < 0 || sums_in_memory ? 1 : power_of_two(grid->summed_slots, slots);
    work.copies = CEIL_DIV(grid->summed_slots, grid->sharing);
    work.blocks = CEIL_DIV(work.copies * grid->sharing * grid->kept_slots, slots);
    work.threads = slots * grid->lanes;
    int64_t size = sum < 0 ? 0 : nest->operands[sum].size;
    grid->inv_terms = nest->elements ? (double)size / nest->elements : 0;
    grid->row_terms = MAX(nest->length, 1);
    grid->copy_size = work.copies > 1 || sums_in_memory ? size : 0;
    return work;
}

static int64_t copy_bytes(const Operand *y) {
    return y->size * (y->kind == STORE ? 0 : y->kind == VARIANCE ? 12 : 4);  // as in sums.cuh
}

static const char *place_copies(Call *call, const Nest *nest, int64_t copies) {
    int64_t bytes = 0;
    for (int i = 0; i < nest->count; i++) bytes += copies * copy_bytes(nest->operands + i);
    char *next = call->scratch(call, bytes);
    TRY(next);
    for (Operand *y = nest->operands; y < nest->operands + nest->count; y++)
        if (y->kind != STORE) y->partials = next, next += copies * copy_bytes(y);
    return NULL;
}

// The parameter is `struct Plan` of loops.cuh.
static const char *run(Call *call, int kernel, const Nest *nest, const Work *work) {
    const Grid *grid = &work->grid;
    int loops = 1 + call->arguments->loops - call->arguments->row_loops;
    int64_t words[sizeof *grid / 8 + loops + nest->count * (2 + loops)];
    int64_t *word = (int64_t *)memcpy(words, grid, sizeof *grid) + sizeof *grid / 8;
    for (int loop = 0; loop < loops; loop++) *word++ = work->extent[loop];
    for (int i = 0; i < nest->count; i++) {
        const Operand *x = nest->operands + i;
        *word++ = (int64_t)(x->partials ? x->partials : x->data);
        *word++ = stride_of(nest, i, grid->walked, work->width) * work->extent[grid->walked];
        for (int loop = 0; loop < loops; loop++)
            *word++ = loop < grid->rank ? stride_of(nest, i, loop, work->width) : 0;
    }
    return launch(call, kernel, work->blocks, 1, work->threads, words);
}

// The parameter is `struct Partials` of sums.cuh. A block reads at least a sector of each copy.
static const char *add_copies(Call *call, const Nest *nest, const Work *work) {
    int64_t size = work->grid.copy_size, words[sizeof(Copies) / 8 + 2 * nest->count], sums = 0;
    int64_t sharing = power_of_two(work->copies / 4, MOST_THREADS / power_of_two(size, 8));
    int64_t threads = MAX(sharing * power_of_two(size, MOST_THREADS / sharing), WARP);
    memcpy(words, &(Copies){work->copies, size, sharing, work->grid.inv_terms}, sizeof(Copies));
    int64_t *word = words + sizeof(Copies) / 8;
    for (const Operand *y = nest->operands; y < nest->operands + nest->count; y++)
        if (y->kind != STORE) *word++ = (int64_t)y->partials, *word++ = (int64_t)y->data, sums++;
    return launch(call, ADD_COPIES, CEIL_DIV(size, threads / sharing), sums, threads, words);
}

EXPORT const char *loops(Call *call) {
    int count = operand_count(call);
    Operand operands[count];
    int64_t steps[count];
    Nest nest;
    PASS_ON(read_nest(call, operands, steps, &nest));
    int is_wide = has_vectors(call->arguments, &nest);
    Work work = divide_work(call->arguments, &nest, is_wide);
    // The wide kernel counts its threads, and the columns of a whole row, in 32 bits.
    if (MAX(work.blocks * work.threads, nest.has_whole_rows * nest.length) > INT32_MAX)
        work = divide_work(call->arguments, &nest, is_wide = 0);
    if (work.grid.copy_size) PASS_ON(place_copies(call, &nest, work.copies));
    PASS_ON(run(call, is_wide ? LOOPS : NARROW_LOOPS, &nest, &work));
    return work.grid.copy_size ? add_copies(call, &nest, &work) : NULL;
}
