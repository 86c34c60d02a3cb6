/* Calls each entry point from four threads. run() returns 0, or the line of a check that failed. */
#include <pthread.h>
#include <string.h>

#include "fastloader.h"

#define CHECK(condition) if (!(condition)) return __LINE__
#define EQUALS(array, type, ...) (memcmp(array, (type[]){__VA_ARGS__}, sizeof array) == 0)

static fl_gather_windows gather;
static fl_pack_rows pack;
static fl_pool_matrix pool;
static const uint16_t tokens[] = {10, 11, 12, 13, 14, 15, 16, 65535};

static int check(void) {
    int32_t x[8], y[8], segments[8], positions[8];
    uint8_t mask[8];
    CHECK(gather(tokens, 8, (int64_t[]){3, 0}, 2, 4, x, y) == FL_OK);
    CHECK(EQUALS(x, int32_t, 13, 14, 15, 16, 10, 11, 12, 13));
    CHECK(EQUALS(y, int32_t, 14, 15, 16, 65535, 11, 12, 13, 14));
    CHECK(gather(tokens, 8, (int64_t[]){4}, 1, 4, x, y) == FL_OUT_OF_RANGE);
    CHECK(gather(0, 8, (int64_t[]){0}, 1, 4, x, y) == FL_BAD_ARGUMENT);

    fl_rows rows = {x, y, segments, positions, mask};
    fl_piece pieces[] = {{0, 0, 2, 0, -1}, {0, 5, 1, 1, -1}, {1, 0, 0, 0, -2}};
    CHECK(pack(tokens, 8, pieces, 3, 2, 4, &rows) == FL_OK);
    CHECK(EQUALS(y, int32_t, 11, 12, 16, -1, -2, -2, -2, -2));
    CHECK(EQUALS(segments, int32_t, 1, 1, 2, 0, 0, 0, 0, 0));
    CHECK(EQUALS(positions, int32_t, 0, 1, 0, 0, 0, 0, 0, 0));
    CHECK(EQUALS(mask, uint8_t, 1, 1, 0, 0, 0, 0, 0, 0));
    CHECK(pack(tokens, 8, pieces, 2, 2, 4, &rows) == FL_BAD_ARGUMENT);
    CHECK(pack(tokens, 8, pieces, 3, 2, 2, &rows) == FL_OUT_OF_RANGE);
    CHECK(pack(tokens, 6, pieces, 3, 2, 4, &rows) == FL_OUT_OF_RANGE);

    float matrix[8];
    CHECK(pool((int32_t[]){0, 1, 3}, 1, 2, 4, matrix) == FL_OK);
    CHECK(EQUALS(matrix, float, 1, 0, 0, 0, 0, 0.5f, 0.5f, 0));
    CHECK(pool((int32_t[]){0, 1, 5}, 1, 2, 4, matrix) == FL_OUT_OF_RANGE);
    return 0;
}

static void *repeat(void *failed) {
    for (int i = 0; i < 10000 && !*(int *)failed; i++) *(int *)failed = check();
    return 0;
}

int run(fl_gather_windows gather_windows, fl_pack_rows pack_rows, fl_pool_matrix pool_matrix) {
    pthread_t threads[4];
    int failed[4] = {0}, result = 0;
    gather = gather_windows, pack = pack_rows, pool = pool_matrix;
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], 0, repeat, &failed[i]) == 0);
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], 0);
        if (failed[i]) result = failed[i];
    }
    return result;
}
