/* Uses every part of the C interface on two linked models. It reads x.bin and new.bin (a value for
 * the weight `w`), and writes what it gets before and after a refit to y.bin. */
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "counter.h"
#include "lookup.h"
#include "mlp.h"

enum { ROWS = 40, WIDTH = 160, BYTES = ROWS * WIDTH * sizeof(float), STREAMS = 50 };
static float x[ROWS][WIDTH], w[WIDTH][WIDTH], before[ROWS][WIDTH], after[ROWS][WIDTH];
static const fs_tensor input = {x, BYTES, FS_FLOAT32, 2, {ROWS, WIDTH}};
static fs_engine *mlp;

#define FAILS(call, status, text) assert((call) == (status) && strstr(fs_last_error(), text))

static void load(const char *path, void *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    assert(file && fread(data, bytes, 1, file) && !fclose(file));
}

static void run_into(void *y) {
    assert(!fs_run(mlp, &input, &(fs_tensor){.data = y, .bytes = BYTES}));
}

static void *run_often(void *unused) {
    for (int n = 0; n < 10; n++) {
        fs_tensor y = {0};
        assert(!fs_run(mlp, &input, &y) && y.bytes == BYTES);
        assert(!memcmp(y.data, before, BYTES) || !memcmp(y.data, after, BYTES));
        free(y.data);
    }
    return unused;
}

static void queries_and_bad_tensors(void) {
    const fs_spec *spec = fs_input(mlp, 0);
    assert(fs_input_count(mlp) == 1 && fs_output_count(mlp) == 1 && fs_weight_count(mlp) == 3);
    assert(!fs_input(mlp, 1) && !fs_output(mlp, -1) && !fs_weight(mlp, 3));
    assert(!strcmp(spec->name, "x") && spec->shape[0] == -1 && spec->shape[1] == WIDTH);
    fs_tensor y = {0}, bad = input;
    assert(!fs_infer_shapes(mlp, &input, &y) && y.shape[0] == ROWS && y.bytes == BYTES && !y.data);
    bad.shape[1] = 3;
    FAILS(fs_run(mlp, &bad, &y), FS_SHAPE_ERROR, "input 'x' has 3 along axis 1, but needs 160");
    bad.shape[1] = WIDTH + 1;
    FAILS(fs_run(mlp, &bad, &y), FS_INPUT_ERROR, "but its shape needs");
    bad.shape[1] = -1;
    FAILS(fs_run(mlp, &bad, &y), FS_SHAPE_ERROR, "negative");
    bad.rank = 99;
    FAILS(fs_infer_shapes(mlp, &bad, &y), FS_SHAPE_ERROR, "rank 99");
    bad.dtype = FS_INT8;
    FAILS(fs_run(mlp, &bad, &y), FS_INPUT_ERROR, "float32");
    FAILS(fs_run(mlp, NULL, &y), FS_OPTION_ERROR, "fs_run needs");
    FAILS(fs_run(mlp, &input, &((fs_tensor){.data = after, .bytes = 4})), FS_INPUT_ERROR, "'y'");
    assert(!y.data);

    fs_tensor both = input;
    both.data = memcpy(after, x, BYTES);
    assert(!fs_run(mlp, &both, &both) && !memcmp(after, before, BYTES));
}

static void refits(void) {
    const char *names[] = {"w", "nothing"};
    fs_tensor values[2] = {{w, sizeof w, FS_FLOAT32, 2, {WIDTH, WIDTH}}};
    FAILS(fs_refit(mlp, 2, names, values), FS_INPUT_ERROR, "'nothing'");
    FAILS(fs_refit(mlp, 1, names, &input), FS_SHAPE_ERROR, "'w'");
    run_into(after);
    assert(!memcmp(after, before, BYTES) && !fs_refit(mlp, 1, names, values));
    run_into(after);

    fs_engine_destroy(mlp);
    assert(!fs_engine_create(&mlp_model, 3, &mlp));
    pthread_t threads[8];
    for (int n = 0; n < 8; n++) assert(!pthread_create(threads + n, NULL, run_often, NULL));
    assert(!fs_refit(mlp, 1, names, values) && !fs_refit(mlp, 0, NULL, NULL));
    for (int n = 0; n < 8; n++) pthread_join(threads[n], NULL);
}

static void sizes_from_data_and_streams(void) {
    fs_engine *lookup;
    assert(!fs_engine_create(&lookup_model, 0, &lookup));
    FAILS(fs_refit(lookup, 0, NULL, NULL), FS_OPTION_ERROR, "not refittable");
    int64_t good[] = {3, 0, 4}, bad[] = {77}, found[2];
    fs_tensor ids[] = {{good, sizeof good, FS_INT64, 1, {3}}, {bad, sizeof bad, FS_INT64, 1, {1}}};
    fs_tensor out[STREAMS][2] = {{{0}}}, none[2] = {{0}};
    assert(!fs_infer_shapes(lookup, ids, none) && none[1].shape[1] == -1 && !none[1].bytes);
    fs_tensor small[2] = {{0}, {.data = found, .bytes = 8}};
    FAILS(fs_run(lookup, ids, small), FS_INPUT_ERROR, "'found' has 8 bytes");
    small[1].bytes = sizeof found;
    assert(!small[0].data && !fs_run(lookup, ids, small) && found[1] == 2);
    free(small[0].data);

    fs_stream *streams[STREAMS];
    fs_future *failed[STREAMS], *passed[STREAMS];
    for (int n = 0; n < STREAMS; n++) {
        assert(!fs_stream_create(streams + n));
        assert(!fs_run_async(lookup, streams[n], ids + 1, none, failed + n));
        assert(!fs_run_async(lookup, streams[n], ids, out[n], passed + n));
    }
    fs_engine_destroy(lookup);
    for (int n = 0; n < STREAMS; n++) {
        assert(!fs_future_wait(passed[n]) && fs_future_done(failed[n]));
        FAILS(fs_future_wait(failed[n]), FS_DATA_ERROR, "77");
        assert(((float *)out[n][0].data)[2] == 8 && out[n][1].shape[1] == 2);
        assert(((int64_t *)out[n][1].data)[1] == 2);
        free(out[n][0].data), free(out[n][1].data);
        fs_future_destroy(failed[n]), fs_future_destroy(passed[n]), fs_stream_destroy(streams[n]);
    }
}

static void cancelling_and_forking(int forks) {
    fs_engine *counter;
    fs_stream *stream;
    fs_future *endless, *brief;
    int64_t many = (int64_t)1 << 39, few = 3;
    double start = 1, end = 0;
    fs_tensor inputs[] = {{&many, 8, FS_INT64, 0, {0}}, {&start, 8, FS_FLOAT64, 1, {1}}};
    fs_tensor unused = {0}, y = {.data = &end, .bytes = 8};
    assert(!fs_engine_create(&counter_model, 0, &counter) && !fs_stream_create(&stream));
    assert(!fs_run_async(counter, stream, inputs, &unused, &endless));
    inputs[0].data = &few;
    int status = 0;
    if (forks && !fork()) {
        run_often(NULL);
        assert(!fs_run_async(counter, stream, inputs, &y, &brief) && !fs_future_wait(brief));
        _exit(fs_future_wait(endless) != FS_CANCELLED_ERROR || end != 4);
    }
    assert(!forks || (wait(&status) > 0 && !status));
    assert(!fs_run_async(counter, stream, inputs, &y, &brief) && !fs_future_done(brief));
    fs_future_cancel(endless);
    fs_stream_destroy(stream);
    FAILS(fs_future_wait(endless), FS_CANCELLED_ERROR, "cancelled");
    assert(!fs_future_wait(brief) && end == 4 && !unused.data);
    fs_future_destroy(endless), fs_future_destroy(brief), fs_engine_destroy(counter);
}

int main(int argc, char **argv) {
    load("x.bin", x, sizeof x);
    load("new.bin", w, sizeof w);
    FAILS(fs_engine_create(&mlp_model, -1, &mlp), FS_OPTION_ERROR, "threads");
    assert(!fs_engine_create(&mlp_model, 2, &mlp));
    printf("%s", fs_engine_target(mlp));
    fflush(stdout);
    run_into(before);
    queries_and_bad_tensors();
    refits();
    sizes_from_data_and_streams();
    cancelling_and_forking(argc > 1 && !strcmp(argv[1], "fork"));
    fs_engine_destroy(mlp);
    FILE *file = fopen("y.bin", "wb");
    assert(file && fwrite(before, BYTES, 1, file) && fwrite(after, BYTES, 1, file));
    return fclose(file);
}
