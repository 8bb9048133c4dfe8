// Calls the library from many threads: threads SCENARIO ROUNDS COUNTER_PROGRAM
// It exits with 1 at the first wrong status or value.

#include <burnish.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define THREADS 8
// Long enough that the library shares the work between its own threads.
#define LENGTH 200000

#define EXPECT(condition)                                                               \
    do {                                                                                \
        if (!(condition)) {                                                             \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, bn_last_error()); \
            _Exit(1);                                                                   \
        }                                                                               \
    } while (0)
#define OK(call) EXPECT((call) == BN_OK)

static int rounds;
static const char *path;
static pthread_barrier_t barrier;
static bn_tensor *tensor;
static bn_program *program;
static atomic_int uses, frees;
// For each count that the program can reach, how many runs have given it.
static atomic_int *seen;

static void meet(void) { pthread_barrier_wait(&barrier); }

// Each thread fails in its own words, and reads them only after all the others have failed too.
static void errors(int id) {
    char own[32];
    EXPECT(strcmp(bn_last_error(), "") == 0);
    for (int round = 0; round < rounds; round++) {
        int count = -(round * THREADS + id) - 1;
        EXPECT(bn_set_num_threads(count) == BN_ERROR_ARGUMENT);
        const char *text = bn_last_error();
        meet();
        OK(bn_synchronize("cpu"));
        snprintf(own, sizeof own, "got %d", count);
        EXPECT(strstr(text, own) && strcmp(strstr(text, own), own) == 0);
        meet();
    }
}

// The sum of `factor` times `x`, which is 0, 1, 2, ...
static bn_status scaled_sum(const bn_tensor *x, int factor) {
    bn_tensor *scale, *product, *sum;
    int64_t value;
    OK(bn_full(factor, NULL, 0, BN_INT64, "cpu", &scale));
    bn_status status = bn_binary(BN_MULTIPLY, x, scale, &product);
    OK(bn_tensor_free(scale));
    if (status != BN_OK) return status;
    OK(bn_reduce(BN_SUM, product, NULL, 0, false, &sum));
    OK(bn_tensor_to_bytes(sum, &value, sizeof value));
    EXPECT(value == (int64_t)factor * LENGTH * (LENGTH - 1) / 2);
    OK(bn_tensor_free(product));
    return bn_tensor_free(sum);
}

// Adds 1 to each of the program's three counts, through a batch of 1, 2 or 4, and gives them.
static bn_status count_once(int id, int *count) {
    int64_t shape[] = {1 << id % 3, 3};
    bn_tensor *inputs[2], *outputs[2];
    float sums[3];
    OK(bn_full(1.0 / (double)shape[0], shape, 2, BN_FLOAT32, "cpu", &inputs[0]));
    OK(bn_full(0, shape, 1, BN_INT32, "cpu", &inputs[1]));
    bn_status status = bn_program_run(program, inputs, 2, outputs, 2);
    for (int i = 0; i < 2; i++) OK(bn_tensor_free(inputs[i]));
    if (status != BN_OK) return status;
    OK(bn_tensor_to_bytes(outputs[0], sums, sizeof sums));
    EXPECT(sums[0] >= 1 && sums[0] == sums[1] && sums[1] == sums[2]);
    *count = (int)sums[0];
    for (int i = 0; i < 2; i++) OK(bn_tensor_free(outputs[i]));
    return BN_OK;
}

static void make_shared(void) {
    OK(bn_arange(0, LENGTH, 1, BN_INT64, "cpu", &tensor));
    OK(bn_program_load(path, NULL, &program));
}

// No update is lost or seen twice, while one thread keeps taking the library's resources away.
static void sharing(int id) {
    if (id == 0) make_shared();
    meet();
    for (int round = 0, count; round < rounds; round++) {
        OK(scaled_sum(tensor, id + round));
        OK(count_once(id, &count));
        EXPECT(count <= THREADS * rounds && atomic_fetch_add(&seen[count - 1], 1) == 0);
        if (id == 0) OK(round % 2 ? bn_release_resources() : bn_set_num_threads(2 + round % 3));
    }
    meet();
    if (id == 0) OK(bn_tensor_free(tensor) | bn_program_free(program));
}

// Two threads race to free what the rest are using. A use is right, or else is refused.
static void freeing(int id) {
    for (int round = 0, count; round < rounds; round++) {
        if (id == 0) {
            make_shared();
            uses = frees = 0;
        }
        meet();
        if (id < 2) {
            while (uses < THREADS) sched_yield();
            frees += (bn_tensor_free(tensor) == BN_OK) + (bn_program_free(program) == BN_OK);
        } else {
            bn_status status;
            while ((status = id % 2 ? scaled_sum(tensor, id) : count_once(id, &count)) == BN_OK) {
                uses++;
            }
            EXPECT(status == BN_ERROR_HANDLE);
        }
        meet();
        if (id == 0) EXPECT(frees == 2);
    }
}

static void (*scenario)(int);

static void *start(void *id) {
    scenario((int)(intptr_t)id);
    return NULL;
}

int main(int argc, char **argv) {
    EXPECT(argc == 4);
    if (strcmp(argv[1], "errors") == 0) scenario = errors;
    if (strcmp(argv[1], "sharing") == 0) scenario = sharing;
    if (strcmp(argv[1], "freeing") == 0) scenario = freeing;
    rounds = atoi(argv[2]);
    path = argv[3];
    seen = calloc((size_t)(THREADS * rounds), sizeof *seen);
    EXPECT(scenario && rounds > 0 && seen);

    pthread_t threads[THREADS];
    EXPECT(pthread_barrier_init(&barrier, NULL, THREADS) == 0);
    for (intptr_t id = 0; id < THREADS; id++) {
        EXPECT(pthread_create(&threads[id], NULL, start, (void *)id) == 0);
    }
    for (int id = 0; id < THREADS; id++) EXPECT(pthread_join(threads[id], NULL) == 0);
    EXPECT(strcmp(bn_last_error(), "") == 0);
    free(seen);
    OK(bn_release_resources());
    return 0;
}
