// What loops.c tells loops.cuh.
//
// A thread has a fixed place along all loops but one, down which it walks by a constant stride. So
// it divides only once, and what depends only on its columns stays in its registers, sums included.
// The row counts as loop 0, in vectors, and the loops around it follow from the innermost.
//
// `lanes` neighbouring threads lie along a row, and make a slot. Neighbouring slots, `sharing` of
// them, add up their sums within the block. If more slots have terms of the same sum, each such
// team writes a copy, and a second launch adds up the copies. Nothing is atomic, and the order of
// the terms depends only on shapes and alignment, so a run repeats bit for bit.
#pragma once

enum { MOST_THREADS = 512 };

typedef struct {
    int64_t length, rank;  // the elements of a row; the loops, with the row
    int64_t lanes, sharing;
    int64_t kept;  // a bit for each loop along which the sums vary
    int64_t kept_slots, summed_slots;  // how many lie along those loops, and along the others
    int64_t walked, turns, longer_walks;  // the loop; so many slots at its start take one more turn
    int64_t copy_size;  // the elements of a sum, or 0 if there are no copies
    float inv_terms, row_terms;  // for the means across rows, and along one
} Grid;

typedef struct {
    int64_t copies, size, sharing;
    float inv_terms;
} Copies;
