/* fastloader's kernels for C, on 64-bit systems.
 *
 * There is nothing to link. In Python, fastloader_kernels.capi.address(name, dtype) gives a function's
 * address: cast it to its type below. Any thread may call it, without the GIL, until the interpreter
 * exits. Arrays are row-major and aligned to their element. On an error the outputs are undefined.
 */
#ifndef FASTLOADER_H
#define FASTLOADER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    FL_OK = 0,
    FL_BAD_ARGUMENT = 1, /* a null or misaligned pointer, a negative size, or rows out of order */
    FL_OUT_OF_RANGE = 2, /* a window, piece or bound that lies outside its array */
    FL_ID_OVERFLOW = 3   /* a token that does not fit int32 */
};

/* "gather_windows": row i of inputs starts at tokens[starts[i]], and of targets one token later.
 * tokens has the dtype given to address(). Both outputs are [n_rows, seq_len]. */
typedef int32_t (*fl_gather_windows)(const void *tokens, int64_t n_tokens, const int64_t *starts,
                                     int64_t n_rows, int64_t seq_len, int32_t *inputs, int32_t *targets);

/* length (input, target) pairs, so length + 1 tokens from start. */
typedef struct {
    int64_t row, start, length;
    int64_t flags;  /* 0, or 1 to leave the last target out of loss_mask */
    int64_t pad_id; /* that of a row's last piece fills the rest of the row */
} fl_piece;

/* Each is [n_rows, seq_len]. */
typedef struct {
    int32_t *inputs, *targets, *segment_ids, *positions;
    uint8_t *loss_mask;
} fl_rows;

/* "pack_rows": writes the pieces of each row side by side. Pieces are sorted by row, and every row has
 * one at least: of length 0 if the row is all padding. */
typedef int32_t (*fl_pack_rows)(const void *tokens, int64_t n_tokens, const fl_piece *pieces,
                                int64_t n_pieces, int64_t n_rows, int64_t seq_len, const fl_rows *out);

/* "pool_matrix": from strictly rising bounds [n_rows, n_frames + 1], writes [n_rows, n_frames, n_latents]
 * with 1 / width over the latents of each frame and 0 elsewhere. */
typedef int32_t (*fl_pool_matrix)(const int32_t *bounds, int64_t n_rows, int64_t n_frames,
                                  int64_t n_latents, float *out);

#ifdef __cplusplus
}
#endif

#endif
