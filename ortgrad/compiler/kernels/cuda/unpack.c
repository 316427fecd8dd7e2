// Launching unpack.cu.
#include "launch.h"
#include "packed.h"
#include "unpack.h"

enum Helpers { UNPACK };

struct Arguments {
    Quantization quantization;  // its block size is a power of two
    int64_t start, stop;  // of the rows
    int64_t type;  // of the result
};

EXPORT const char *unpack(Call *call) {
    const Arguments *args = call->arguments;
    Packed p;
    PASS_ON(read_packed(&p, call->inputs, call->input_count, args->quantization));
    Unpacking u = {p.scales, .levels = p.levels, .start = args->start, p.columns, p.blocks,
                   __builtin_ctz(p.block_size), p.bits, args->type};
    if (p.zeros && p.zeros->type == FLOAT) u.float_zeros = p.zeros->data;
    else if (p.zeros) u.packed_zeros = p.zeros->data;
    int64_t count = args->stop - args->start;
    TRY(u.weights = call->output(call, 0, u.type, SHAPE(count, p.columns)));
    return launch(call, UNPACK, count, 1, UNPACK_THREADS, &u);
}
